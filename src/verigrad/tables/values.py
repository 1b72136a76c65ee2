"""The words that a table's enumerated columns may hold."""

from typing import Literal

# What a pipeline trains: a language model, or a policy in an environment. Each has its own tables.
Kind = Literal["text", "control"]
StopReason = Literal["end_token", "stop_text", "length"]
Status = Literal["ok", "malformed", "error", "timeout"]
