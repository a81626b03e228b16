"""`dibs demo`: workers race, die and stall, and an audit checks the promise."""
