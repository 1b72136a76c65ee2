"""The tables that pass between stages: their columns and their checks."""
