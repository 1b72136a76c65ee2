"""Verdicts, and the verifiers that belong to no task family."""
