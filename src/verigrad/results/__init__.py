"""What can be done with a stored run: read its rollouts, score it, replay a stage and export it."""
