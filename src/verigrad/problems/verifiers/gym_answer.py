"""The `reasoning-gym` verifier: the one stated answer is the task's reference, or another that solves it.

reasoning-gym's own scorers pay for near misses and for substrings, and several run the answer as Python. So one is
asked only where a task has other right answers, and only if it is listed here, as read in release 0.1.25.
"""

import contextlib
import functools
import json
import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from verigrad.problems.gym import COLUMN
from verigrad.problems.gym.arithmetic import reaches
from verigrad.problems.gym.generators import Entry, Generator, generator, registry
from verigrad.problems.verifiers import exact, stated
from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.types import Verdict
from verigrad.util.errors import InputError

_ANY, _DECIMAL = r"(?s).+", r"-?[0-9]+(?:\.[0-9]+)?"
# The form that an answer must have before its scorer is asked, since some skip what they do not understand.
OWN_SCORER = {
    "advanced_geometry": rf"{_DECIMAL}°?|\(?{_DECIMAL}, ?{_DECIMAL}\)?",
    "bitwise_arithmetic": _ANY,
    "boxnet": _ANY,
    "complex_arithmetic": r"[-+0-9. ]*[ij]?",
    "cryptarithm": _ANY,
    "fraction_simplification": r"[0-9]+ ?/ ?[0-9]+|\\d?frac\{[0-9]+\}\{[0-9]+\}",
    "graph_color": _ANY,
    "group_anagrams": _ANY,
    "jugs": _ANY,
    "kakurasu": r"[01\s]+",
    "knights_knaves": _ANY,
    "palindrome_generation": _ANY,
    "palindrome_partitioning": _ANY,
    "polynomial_equations": rf"{_DECIMAL}(?:, ?{_DECIMAL})*",
    "pool_matrix": r"[-0-9.\s]+",
    "power_function": _ANY,
    "prime_factorization": _ANY,
    "quantum_lock": r"[A-C](?:(?: ?(?:→|->|,) ?| )[A-C])*",
    "rubiks_cube": _ANY,
    "rush_hour": r"(?:[A-Z][-+][0-9]+[,\s]*)+",
    "shortest_path": r"(?:(?:up|down|left|right)\s*)+",
    "sokoban": r"[LRUD ]+",
    "tower_of_hanoi": r"(?:Move disk [0-9]+ from Peg [0-9]+ to Peg [0-9]+\s*)+",
}


def _is_near(text: str, entry: Entry, *, relative: float) -> bool:
    text = text.replace(",", "") if _THOUSANDS.fullmatch(text) else text
    return math.isclose(Fraction(text) if "/" in text else float(text), float(entry["answer"]), rel_tol=relative)


# In place of scorers that run the answer, or that pass a wrong one.
OUR_SCORER: dict[str, Callable[[str, Entry], bool]] = {
    "coin_flip": functools.partial(_is_near, relative=1e-3),
    "countdown": lambda text, entry: reaches(text, entry["metadata"]["numbers"], entry["metadata"]["target"]),
    "decimal_arithmetic": functools.partial(_is_near, relative=1e-9),
    "n_queens": lambda text, entry: _plain(text) in map(_plain, entry["metadata"]["valid_answers"]),
    "number_format": functools.partial(_is_near, relative=1e-14),
    "puzzle24": lambda text, entry: reaches(text, entry["metadata"]["numbers"], 24),
}


def prepare() -> dict[str, Any]:
    """Import the package before the clock of any answer starts. Most tasks can be judged without it."""
    with contextlib.suppress(InputError):
        registry()
    return {}


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    reference, solves = str(task.get("answer") or ""), _other_solutions(task)

    def is_right(text: str) -> bool:
        return bool(_bare(text)) and (_plain(text) == _plain(reference) or solves(_bare(text)))

    reply = stated.reply_of(completion)
    texts = stated.answer_texts(reply, is_right)
    given = _plain(" or ".join(texts))
    # The answer may itself hold a marker.
    if is_right(reply) or all(map(is_right, texts)):
        return right("That is the answer.", _plain(reference) or given)
    # An explanation may follow one word. After more, it could not be told from more of the answer.
    if len(reference.split()) == 1 and exact.verify({"answer": reference}, completion).correct:
        return right("That is the answer.", _plain(reference))
    return wrong("That is not the answer.", given) if given else malformed("The answer is empty.")


def _other_solutions(task: Mapping[str, Any]) -> Callable[[str], bool]:
    """The test of an answer that is not the reference."""
    origin = task.get(COLUMN)
    if not origin or origin["name"] not in (*OWN_SCORER, *OUR_SCORER):
        return lambda text: False
    name = origin["name"]
    source, entry = _generated_again(json.dumps(origin))
    if entry["question"].split() != task["question"].split():
        raise ValueError(f"{name} now gives another question for this task's seed")

    def solves(text: str) -> bool:
        # A scorer raises on much that is no answer.
        with contextlib.suppress(Exception):
            if name in OUR_SCORER:
                return OUR_SCORER[name](text, entry)
            return bool(re.fullmatch(OWN_SCORER[name], text)) and source.score(text, entry) >= 1
        return False

    return solves


@functools.lru_cache(maxsize=256)
def _generated_again(origin: str) -> tuple[Generator, Entry]:
    """An entry holds sets, tuples and fractions, which a task's row could not."""
    fields = json.loads(origin)
    source = generator(fields["name"], fields["options"])
    return source, source.entry(fields["seed"])


_WRAPPED = re.compile(r"```\w*\n(.*)```|\*\*(.*)\*\*|`(.*)`|\$(.*)\$", re.DOTALL)
# The whole of a word, so that 1e5 in base 16 and the time 06:05 stay as they are.
_NUMBER = re.compile(r"(?<![^\s\[(,\"])-?[0-9]+\.[0-9]+(?![^\s\]),\"])")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{,2}(?:,[0-9]{3})+(?:\.[0-9]+)?")


def _bare(text: str) -> str:
    """Without a closing full stop, or markup around the whole of it."""
    text = text.strip().removesuffix(".")
    wrapped = _WRAPPED.fullmatch(text)
    return (wrapped[wrapped.lastindex or 0].strip().removesuffix(".") if wrapped else text).strip()


def _plain(text: str) -> str:
    """One spelling for answers that differ only in case, spacing, the kind of quotes, or how a number is written."""
    text = _bare(text).casefold().replace("'", '"')
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    text = _NUMBER.sub(lambda number: f"{Decimal(number[0]):f}".rstrip("0").removesuffix("."), text)
    lines = (re.sub(" ?, ?", ",", " ".join(line.split())) for line in text.splitlines())
    return "\n".join(filter(None, lines))
