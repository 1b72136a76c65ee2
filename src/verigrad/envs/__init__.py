"""The tasks that a language model is given, and the rewards that judge its answers."""
