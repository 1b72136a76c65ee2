"""The model being trained: loading it, prompting it, and scoring completions with it."""
