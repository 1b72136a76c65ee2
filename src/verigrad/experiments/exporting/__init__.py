"""What can be done with a stored run: score it, replay a stage and export it."""
