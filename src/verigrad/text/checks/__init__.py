"""`verigrad check`: find what would waste a run, before it starts."""
