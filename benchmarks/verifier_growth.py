"""How the time of the verifiers that run without a time limit grows with an answer's length. It prints JSON.

Each figure is the time on repetitive text over that on a tenth as much, so linear time gives 10 and quadratic 100.
"""

import json
import timeit

from verigrad.problems.verifiers import QUICK, load_built_in

_TASK = {"question": "Which floats?\nA. granite\nB. lead\nC. cork", "answer": "C"}
_PIECES = (" ", "*", "or ", ". ", "C, ", "Answer: C\n", "\\boxed{", "\\boxed{C} ", "1", "so ", "<answer>")
_CHARACTERS = 10_000


def seconds(name: str, characters: int) -> float:
    verify = load_built_in(name, {})
    texts = ["C\n" + piece * (characters // len(piece)) for piece in _PIECES]
    return min(timeit.repeat(lambda: [verify(_TASK, text) for text in texts], number=1, repeat=3))


if __name__ == "__main__":
    print(json.dumps({name: round(seconds(name, 10 * _CHARACTERS) / seconds(name, _CHARACTERS), 1) for name in QUICK}))
