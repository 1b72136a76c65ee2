"""Tasks of the user's own: files, data sets and generators, and their mix with the built-in families."""
