"""Arms times seeds: planning their runs, starting them, and telling which differences are real."""
