"""Improve a language model with rewards that a program can verify."""

__version__ = "0.1.0"
