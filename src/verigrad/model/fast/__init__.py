"""The fast path: it computes a shared beginning of several texts only once."""
