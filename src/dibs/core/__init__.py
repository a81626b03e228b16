"""Values and pure rules. Nothing here calls a store or starts a thread."""
