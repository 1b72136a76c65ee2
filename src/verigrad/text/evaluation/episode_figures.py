"""What episodes with tools or an environment looked like: their turns, their calls and how they ended."""

import json
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from verigrad.types import Message, Row


def played(rows: Sequence[Row]) -> list[Row]:
    """Those among rollouts or evaluation rows that had tools or an environment."""
    return [row for row in rows if row.get("transcript")]


def tool_results(rows: Sequence[Row]) -> list[Message]:
    """One for each call that the model wrote."""
    return [message for row in played(rows) for message in json.loads(row["transcript"]) if message["role"] == "tool"]


def episode_metrics(rows: Sequence[Row]) -> Row:
    """Columns of the `metrics` table. There are none for single answers."""
    if not (episodes := played(rows)):
        return {}
    results, endings = tool_results(episodes), Counter(row["ending"] for row in episodes)
    return {
        "mean_turns": fmean(row["turns"] for row in episodes),
        "tool_calls": len(results),
        "bad_calls": sum(bool(result.get("is_error")) for result in results),
        "out_of_turns": endings["out_of_turns"] / len(episodes),
        "environment_failures": endings["not_started"] + endings["crashed"],
    }


def describe_episodes(episodes: Sequence[Row]) -> Row:
    """Means for an episode. `bad_calls` is a share of the calls, and a call that failed counts for no tool."""
    results = tool_results(episodes)
    by_tool = Counter(result["name"] for result in results if not result.get("is_error"))
    endings = Counter(row["ending"] for row in episodes)
    return {
        "turns": fmean(row["turns"] for row in episodes),
        "calls_by_tool": {name: count / len(episodes) for name, count in sorted(by_tool.items())},
        "bad_calls": 1 - by_tool.total() / len(results) if results else 0.0,
        **{ending: endings[ending] / len(episodes) for ending in ("out_of_turns", "out_of_tokens")},
        "failures": (endings["not_started"] + endings["crashed"]) / len(episodes),
    }
