"""Read the rows of a file, one at a time, whatever its format. Nothing here knows what a task is."""
