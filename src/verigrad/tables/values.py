"""The words that a table's enumerated columns may hold."""

from typing import Literal

StopReason = Literal["end_token", "stop_text", "length"]
Status = Literal["ok", "malformed", "error", "timeout"]
