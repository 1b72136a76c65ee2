"""A round's rollouts as people read them: each with its question, verdict and advantage."""

from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.types import Row

_FROM_TASK = ("category", "difficulty", "question", "answer")
_FROM_VERDICT = ("reward", "correct", "status", "feedback")


def verdict_word(row: Row) -> str:
    """right, wrong, malformed, error or timeout."""
    return "right" if row["correct"] else "wrong" if row["status"] == "ok" else str(row["status"])


def read_rollouts(folder: RunFolder, number: int) -> list[Row]:
    def rows(name: str) -> list[Row]:
        return list(read_table(folder.round_table(name, number), name).to_pylist())

    tasks = {task["group"]: task for task in rows("tasks")}
    verdicts = {(row["group"], row["sample"]): row for row in rows("verdicts")}
    advantages = {(row["group"], row["sample"]): row["advantage"] for row in rows("batch") if row["in_loss"]}
    joined = []
    for rollout in rows("rollouts"):
        key = rollout["group"], rollout["sample"]
        joined.append(
            {
                **{name: rollout[name] for name in ("round", "group", "sample", "task_id")},
                **{name: tasks[rollout["group"]][name] for name in _FROM_TASK},
                **{name: rollout[name] for name in ("completion", "stop_reason")},
                "verdict": verdict_word(verdicts[key]),
                **{name: verdicts[key][name] for name in _FROM_VERDICT},
                "advantage": advantages.get(key),
            }
        )
    return joined
