import random

import pytest

from verigrad.text.evaluation.scores import accuracy, cons_at_k, paired_gain, pass_at_k, score_split
from verigrad.text.view import conclusion


def rows(marks, **columns):
    """R is right, W wrong, M malformed and E an error of the verifier."""
    status = {"R": "ok", "W": "ok", "M": "malformed", "E": "error"}
    return [
        {
            "task_id": index,
            "category": "a",
            "difficulty": 1,
            "greedy": True,
            "stop_reason": "end_token",
            "correct": mark == "R",
            "status": status[mark],
            "reward": None if mark == "E" else 1.0,
            "extracted": mark if mark in "RW" else None,
            **columns,
        }
        for index, mark in enumerate(marks)
    ]


def test_the_interval_is_wilsons():
    assert accuracy(rows("R" * 81 + "W" * 181 + "E")) == {
        "accuracy": 81 / 263,
        "n": 263,
        "interval": pytest.approx([0.2553, 0.3662], abs=1e-4),
    }


def test_a_split_is_scored_by_family_level_and_samples():
    greedy = rows("RM") + rows("W", task_id=2, category="b", difficulty=3)
    sampled = rows("WRRM", task_id=0, greedy=False) + rows("MMWR", task_id=1, greedy=False)
    scores = score_split(greedy + sampled + rows("WWWW", task_id=2, greedy=False))
    expected = {
        "accuracy": 1 / 3,
        "well_formed": 2 / 3,
        "avg_at_k": 0.25,
        "pass_at_k": 2 / 3,
        "cons_at_k": 1 / 3,
        "k": 4,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["by_family"]["a"]["accuracy"] == 0.5
    assert scores["by_family"]["b"]["by_level"]["3"]["n"] == 1


def test_unparsable_answers_do_not_vote():
    assert cons_at_k([None, None, "x"], [False, False, True], 3) == 1
    assert cons_at_k([None, None, "x"], [False, False, True], 2) == 0


def test_pass_at_k_needs_k_samples():
    with pytest.raises(ValueError, match="at least 5 samples"):
        pass_at_k(4, 1, 5)


def test_the_gain_splits_into_format_and_content():
    gain = paired_gain(rows("MMMWWRRMWRE"), rows("RRRRRMWWWRR"))
    assert (gain["n"], gain["difference"], gain["from_format"], gain["from_content"]) == (11, 4 / 11, 2 / 11, 2 / 11)
    assert gain["p_value"] == pytest.approx(2 * (1 + 8 + 28) / 2**8)


def simulate(rng, lose, win):
    before = "".join(rng.choices("RW", k=200))
    flips = {"R": (lose, "W"), "W": (win, "R")}
    after = "".join(flips[mark][1] if rng.random() < flips[mark][0] else mark for mark in before)
    before, after = rows(before), rows(after)
    return {"kind": "text", "baseline": accuracy(before), "final": accuracy(after), "gain": paired_gain(before, after)}


def test_the_gains_interval_covers_the_truth_and_a_real_gain_is_found():
    rng = random.Random(0)
    runs = [simulate(rng, lose=0.1, win=0.4) for _ in range(200)]
    assert 0.91 <= sum(run["gain"]["interval"][0] <= 0.15 <= run["gain"]["interval"][1] for run in runs) / 200 < 0.99
    assert sum("gain is larger than chance" in conclusion(run) for run in runs) / 200 > 0.95


def test_equal_policies_are_rarely_called_different():
    rng = random.Random(0)
    assert sum("no clear difference" not in conclusion(simulate(rng, 0.2, 0.2)) for _ in range(200)) / 200 <= 0.06
