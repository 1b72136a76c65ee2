"""A run from start to end. `rounds.py` is the loop, and `job.py` the steps around it."""
