"""What the reports of both kinds of comparison say alike."""

from collections.abc import Mapping, Sequence

from verigrad.experiments.comparison.finished_run import Results

Rows = list[dict[str, str]]
NOT_EQUAL = (
    "No clear difference does not mean equal: the interval says how large a gap could still be there. More seeds "
    "narrow it most."
)


def gain_verdict(gain: Results) -> str:
    return ("no clear change", "learned", "got worse")[int(gain["direction"])]


def verdict(difference: Results) -> str:
    winners = (f"{difference[side]} is better" for side in ("arm", "against"))
    return ("no clear difference", *winners)[int(difference["direction"])]


def who_wins(differences: Sequence[Results]) -> str:
    beaten: dict[str, list[str]] = {each[side]: [] for each in differences for side in ("against", "arm")}
    for each in differences:
        if each["direction"]:
            winner, loser = (each["arm"], each["against"])[:: each["direction"]]
            beaten[winner].append(loser)
    if not any(beaten.values()):
        return "There is no clear difference between any two arms."
    ranked = sorted((arm for arm in beaten if beaten[arm]), key=lambda arm: -len(beaten[arm]))
    sentences = [f"{arm} is better than {', '.join(beaten[arm])}." for arm in ranked]
    is_complete = sum(map(len, beaten.values())) == len(differences)
    return " ".join([*sentences, "" if is_complete else "Between any other two there is no clear difference."]).strip()


def confidence(intervals: int) -> str:
    held = {1: "hold", 2: "both hold at once"}.get(intervals, f"all {intervals} hold at once")
    return f"{held} with 95% confidence"


def cost_rows(results: Results, columns: Mapping[str, tuple[str, str, int]]) -> Rows:
    """`columns` has each label's figure, format and unit."""
    return [
        {"Arm": name}
        | {
            label: "-" if arm["mean"][key] is None else format(arm["mean"][key] / unit, form)
            for label, (key, form, unit) in columns.items()
        }
        for name, arm in results["arms"].items()
    ]
