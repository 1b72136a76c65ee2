"""DAPO's soft punishment for completions that come close to the length limit."""


def overlong_penalty(length: int, max_length: int, cache_length: int) -> float:
    """Zero until the last `cache_length` tokens, then falling in a line to -1 at `max_length`."""
    if length > max_length:
        return -1.0
    return min(0.0, (max_length - cache_length - length) / cache_length)
