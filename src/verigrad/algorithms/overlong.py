"""DAPO's soft punishment for completions that come close to the length limit."""


def overlong_penalty(length: int, max_length: int, cache_length: int) -> float:
    """Zero until the last `cache_length` tokens, then falling in a line to -1 at `max_length`."""
    if length > max_length:
        return -1.0
    over = length - (max_length - cache_length)
    return -over / cache_length if over > 0 else 0.0
