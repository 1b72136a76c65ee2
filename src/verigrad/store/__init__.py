"""The run folder, and its record in DVC."""
