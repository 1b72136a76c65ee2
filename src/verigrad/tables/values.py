"""Enumerations that several layers share. It imports no package, so any part may use it."""

from typing import Literal

# What a pipeline trains: a language model, or a policy in an environment. Each has its own tables.
Kind = Literal["text", "control"]
StopReason = Literal["end_token", "stop_text", "length"]
AggregationMode = Literal["sequence_mean", "token_mean", "constant_length"]
Status = Literal["ok", "malformed", "error", "timeout"]
FAILURES: tuple[Status, ...] = ("error", "timeout")
# Rewards are weighted and then squared in float32, which ends at 3e38.
MAX_REWARD = 1e12
