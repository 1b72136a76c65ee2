"""Training that goes on from the last promoted adapter, one generation at a time."""
