"""No completion makes a verifier raise or hang."""

import subprocess
import sys
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.problems.family import LEVELS

PIECES = "all no some not are is isn't if so who whom what that to the because too Answer: , . ? [ ] { } \\ * -".split()

# Long runs of what the patterns repeat. A pattern that backtracks would never finish on these.
LONG_RUNS = """
from random import Random
from verigrad.problems import FAMILIES, VERIFIERS
for name, verify in VERIFIERS.items():
    task = FAMILIES.get(name, FAMILIES["syllogism"]).generate(Random(0), 5)._asdict()
    for unit in (" ", "> ", "- ", "so ", "answer ", "all a are ", "if a is ", "who ", "too, ", "1.", "a"):
        for times in (90, 100_000):
            for start in ("", "all "):
                assert not verify(task, start + unit * times + "#").correct
"""


@pytest.mark.parametrize("name", VERIFIERS)
@settings(derandomize=True, database=None, deadline=None, max_examples=120, suppress_health_check=list(HealthCheck))
@given(level=st.sampled_from(LEVELS), seed=st.integers(0, 50), data=st.data())
def test_any_text_gets_a_verdict(name, level, seed, data):
    task = FAMILIES.get(name, FAMILIES["syllogism"]).generate(Random(seed), level)._asdict()
    answer = task["answer"].split()
    # Random text stops at the first format check. An answer with a stretch replaced gets further.
    start, end = sorted(data.draw(st.tuples(*2 * [st.integers(0, len(answer))])))
    piece = st.sampled_from(PIECES + task["question"].split()) | st.text(max_size=5)
    edited = " ".join([*answer[:start], *data.draw(st.lists(piece, max_size=4)), *answer[end:]])
    for completion in (edited, data.draw(st.text())):
        verdict = VERIFIERS[name](task, completion)
        assert verdict.status in ("ok", "malformed")
        assert verdict.reward == (1.0 if verdict.correct else -1.0)
        assert verdict.feedback


def test_long_repetitive_text_does_not_hang():
    # A process of its own, so that a hang fails the test and does not stall the suite.
    subprocess.run([sys.executable, "-c", LONG_RUNS], check=True, timeout=120)
