"""The tasks of the `code` pipeline: write a small function from its description. The tests stay hidden."""

from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple


class Step(NamedTuple):
    """One thing that a function does to the value so far, which is `{x}` in its code. `{n}` is a number."""

    words: str
    code: str
    function: Callable[[Any, int], Any]


ON_NUMBERS = [
    Step("add {n}", "{x} + {n}", lambda x, n: x + n),
    Step("subtract {n}", "{x} - {n}", lambda x, n: x - n),
    Step("multiply by {n}", "{x} * {n}", lambda x, n: x * n),
    Step("take the remainder after dividing by {n}", "{x} % {n}", lambda x, n: x % n),
    Step("divide by {n}, rounding down", "{x} // {n}", lambda x, n: x // n),
    Step("square it", "{x} ** 2", lambda x, n: x**2),
    Step("take the absolute value", "abs({x})", lambda x, n: abs(x)),
]
ON_LISTS = [
    Step("take the sum", "sum({x})", lambda x, n: sum(x)),
    Step("take the largest item", "max({x})", lambda x, n: max(x)),
    Step("take the smallest item", "min({x})", lambda x, n: min(x)),
    Step("take the length", "len({x})", lambda x, n: len(x)),
    Step("take the first item", "{x}[0]", lambda x, n: x[0]),
    Step("take the last item", "{x}[-1]", lambda x, n: x[-1]),
]
TESTS = 8


def functions(rng: Random) -> dict[str, Any]:
    takes_list = rng.random() < 0.5
    name, kind = ("xs", "list") if takes_list else ("x", "number")
    first = rng.choice(ON_LISTS if takes_list else ON_NUMBERS)
    second = rng.choice([step for step in ON_NUMBERS if step != first])
    m, n = rng.randint(2, 30), rng.randint(2, 30)

    inner = first.code.format(x=name, n=m)
    needs_brackets = " " in inner and not second.code.startswith("abs")
    expression = second.code.format(x=f"({inner})" if needs_brackets else inner, n=n)
    inputs = [_list(rng) if takes_list else _number(rng, turn) for turn in range(TESTS)]
    outputs = [second.function(first.function(given, m), n) for given in inputs]
    # Tests that expect only one or two values could be passed by luck.
    if len(set(outputs)) < 3:
        return functions(rng)
    return {
        "question": f"Write f({name}) for a {kind} {name}: {first.words.format(n=m)}, then {second.words.format(n=n)}.",
        # Only the solved examples show this. The verifier goes by the tests.
        "answer": f"def f({name}): return {expression}",
        "test_list": [f"assert f({given}) == {output}" for given, output in zip(inputs, outputs, strict=True)],
        "category": kind,
    }


def _number(rng: Random, turn: int) -> int:
    """Both signs come up, so that leaving out an absolute value fails."""
    return rng.randint(31, 999) * (-1) ** turn


def _list(rng: Random) -> list[int]:
    return [rng.randint(-999, 999) for _ in range(rng.randint(1, 40))]
