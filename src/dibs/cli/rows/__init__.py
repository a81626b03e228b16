"""`dibs enqueue --from`: one task for each row of a file."""
