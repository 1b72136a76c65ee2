"""The `code` verifier, which runs an answer against a task's tests. docs/code.md describes it."""
