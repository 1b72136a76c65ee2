"""What a comparison's reports say of the search that chose its winner."""

import io
import json
from collections.abc import Callable, Iterator

from ruamel.yaml import YAML

from verigrad.config.comparison import UNCHANGED, nested
from verigrad.report.view import Results, Rows, escape, fenced, table

# Writes a score as its kind of pipeline does.
Cell = Callable[[float], str]


def verdict(results: Results) -> str:
    search = results["search"]
    winner = f"The search chose {search['winner']}"
    directions = {each["direction"] for each in results["differences"]} - {0}
    if search["is_unchanged"]:
        return f"{winner}, which is the unchanged pipeline. It found nothing better."
    if directions == {1}:
        return f"{winner}. On fresh seeds and the hold-out it is clearly better than the unchanged pipeline."
    if directions == {-1}:
        return f"{winner}. On fresh seeds and the hold-out it is clearly worse than the unchanged pipeline."
    return f"{winner}. On fresh seeds and the hold-out it is not clearly better than the unchanged pipeline."


def arm_rows(search: Results, cell: Cell) -> Rows:
    """Each arm's values and its validation score at each stop, from the winner down."""
    rows = []
    for name, arm in search["arms"].items():
        row = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arm["keys"].items()}
        for stop, score in zip(search["stops"], arm["scores"], strict=True):
            row[f"At {stop:,}"] = "-" if score is None else cell(score)
        if name == search["winner"]:
            row["Outcome"] = "winner"
        elif arm["diverged"]:
            row["Outcome"] = f"diverged by {arm['last_stop']:,}"
        elif arm["last_stop"] == search["stops"][-1]:
            row["Outcome"] = "lost at the end"
        else:
            row["Outcome"] = f"dropped at {arm['last_stop']:,}"
        rows.append(row)
    return rows


def scores_of_winner(results: Results, cell: Cell) -> Iterator[str]:
    search = results["search"]
    best = search["arms"][search["winner"]]["scores"][-1]
    yield (
        f"Search score: {cell(best)} on validation. It is optimistic, since it is the best of "
        f"{len(search['arms'])} arms on the tasks and seeds that chose it."
    )
    honest = search["holdout"]
    yield (
        f"Honest score: {cell(honest[search['winner']])} on the hold-out, with {len(results['seeds'])} fresh seeds. "
        f"The unchanged pipeline has {cell(honest[UNCHANGED])}."
    )
    tied = sum(arm["scores"][-1] == best for arm in search["arms"].values())
    if tied > 1:
        yield f"{tied} arms ended level. More search_seeds or a larger evaluation.validation_size may part them."


def keys_to_paste(search: Results) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.dump(nested(search["arms"][search["winner"]]["keys"]), text)
    return text.getvalue().rstrip()


def paragraphs(results: Results, cell: Cell) -> list[str]:
    search = results["search"]
    seeds = f"seed{'s' * (len(search['seeds']) > 1)} {', '.join(map(str, search['seeds']))}"
    return [
        "## The search",
        f"{len(search['arms'])} arms were trained with {seeds}. These are their validation scores after so many "
        "samples. At each stop but the last, the better half went on. None of these runs answered the hold-out.",
        table(arm_rows(search, cell)),
        "\n".join(f"- {escape(line)}" for line in scores_of_winner(results, cell)),
        f"The winner's keys, which were chosen for runs of {results['samples']:,} samples:",
        fenced(keys_to_paste(search)),
        "## The test on fresh seeds",
    ]
