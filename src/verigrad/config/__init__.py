"""pipelines.yaml: its keys, and how a named pipeline is read from it."""
