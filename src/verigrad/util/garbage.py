"""Keep Python's garbage collector from going through the libraries' million objects more often than it needs to."""

import atexit
import gc

# How many collections of younger objects come between two of all objects. Python's own number is 10.
_BETWEEN_FULL_COLLECTIONS = 100


def collect_garbage_less_often() -> None:
    """Shorten this process's imports and its exit. Young garbage, such as a step's tensors, goes as soon as before."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _BETWEEN_FULL_COLLECTIONS)
    atexit.register(gc.freeze)
