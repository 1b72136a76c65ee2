"""reasoning-gym's generators, which are an extra. docs/reasoning-gym.md describes them."""

# A source's name is this and a generator's.
PREFIX = "reasoning-gym:"
# The column of a task that says how to generate it again.
COLUMN = "reasoning_gym"
