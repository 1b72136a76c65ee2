"""Statistics over evaluation rows."""
