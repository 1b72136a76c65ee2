"""The process of a guarded verifier. It reads its settings and then one request a line, and answers each in JSON."""

import faulthandler
import json
import os
import sys
from dataclasses import asdict
from typing import Any, TextIO

from verigrad.errors import InputError
from verigrad.rewards.built_in import Scorer, load_built_in, one_by_one
from verigrad.rewards.functions import RewardFunction
from verigrad.verifiers import BUILT_IN
from verigrad.verifiers.verdict import Answer

# How long past its limit a hung verifier lives, if the run that would have stopped it was itself killed.
_GRACE_SECONDS = 5


def _take_standard_streams() -> tuple[TextIO, TextIO]:
    """For the requests and replies alone. What a verifier prints goes to standard error."""
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return requests, replies


def _load(entry: dict[str, Any], rounds: int) -> tuple[Scorer, bool]:
    if entry["name"] in BUILT_IN:
        return one_by_one(load_built_in(entry["name"], entry["options"])), False
    function = RewardFunction(entry["name"], entry["options"], entry["pass_mark"], rounds)
    return function, function.takes_groups


def main() -> None:
    requests, replies = _take_standard_streams()

    def reply(content: object) -> None:
        print(json.dumps(content), file=replies, flush=True)

    settings = json.loads(requests.readline())
    try:
        scorer, takes_groups = _load(settings["entry"], settings["rounds"])
    except InputError as error:
        reply({"refusal": str(error)})
        return
    reply({"takes_groups": takes_groups})
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for request in map(json.loads, requests):
        faulthandler.dump_traceback_later(request["seconds"] + _GRACE_SECONDS, file=nowhere, exit=True)
        verdicts = scorer(request["task"], [Answer(*answer) for answer in request["answers"]])
        faulthandler.cancel_dump_traceback_later()
        reply([verdict and asdict(verdict) for verdict in verdicts])


if __name__ == "__main__":
    main()
