"""Samplers: prompt ids go in, completion ids and their log-probabilities come out."""
