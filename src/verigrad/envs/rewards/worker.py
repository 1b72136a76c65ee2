"""The process of a verifier. It reads its settings and then one request a line, and answers each in JSON."""

import json
import os
from collections.abc import Mapping
from typing import Any, TextIO

from verigrad.envs.rewards.functions import RewardFunction
from verigrad.envs.rewards.independence import Independence
from verigrad.envs.rewards.overlap import Overlap
from verigrad.envs.rewards.protocol import Calling, Request, judged_by
from verigrad.problems.verifiers import BUILT_IN, load_built_in
from verigrad.problems.verifiers.verdict import Answer
from verigrad.util.errors import InputError
from verigrad.util.redaction import known_secrets, redact_printing, remember
from verigrad.util.user_code import code_files, file_of, names_function
from verigrad.util.user_code.file_use import expect_data_files, watching_process


def _take_standard_streams() -> tuple[TextIO, TextIO]:
    """For the requests and replies alone. What a verifier prints goes to standard error."""
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    redact_printing()
    return requests, replies


def _calls_in(message: Mapping[str, Any]) -> list[Request]:
    return [
        Request(task, [Answer(*answer) for answer in answers], Calling(*calling))
        for task, answers, calling in message["calls"]
    ]


class _BuiltIn:
    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self._verifier = load_built_in(name, options)
        self.about: dict[str, object] = {"takes_groups": False, "parameters": {}, "literals": []}

    def __call__(self, message: Mapping[str, Any]) -> dict[str, object]:
        return {"replies": [judged_by(self._verifier, *call) for call in _calls_in(message)]}


class _Function:
    def __init__(self, name: str, options: Mapping[str, Any], rounds: int) -> None:
        self._independence = Independence()
        self._function = function = RewardFunction(name, options, rounds)
        self._overlap = Overlap(function, self._independence)
        files = code_files(file_of(name)) if names_function(name) else []
        source = "".join(file.read_text(errors="replace") for file in files)
        self._independence.watch(function.function, source, function.concurrent)
        self.about = {key: getattr(function, key) for key in ("takes_groups", "parameters", "literals")}

    def __call__(self, message: Mapping[str, Any]) -> dict[str, object]:
        calls, attempts, independence = _calls_in(message), self._function.network.attempts, self._independence
        with independence.calling():
            if "width" in message:
                replies = self._overlap(calls, message["width"], message["seconds"])
            else:
                replies = [self._function(*call, watch=message["watch"]) for call in calls]
        return {
            "replies": replies,
            "has_connected": self._function.network.attempts > attempts,
            "has_slept": independence.has_slept,
            "may_overlap": independence.may_overlap,
            "obstacle": independence.obstacle if independence.waits else None,
        }


def main() -> None:
    requests, replies = _take_standard_streams()

    def reply(content: object) -> None:
        print(json.dumps(content), file=replies, flush=True)

    settings = json.loads(requests.readline())
    for secret in settings["secrets"]:
        remember(secret)
    try:
        name, options = settings["name"], settings["options"]
        with watching_process() as files:
            expect_data_files(options.values())
            scorer = _BuiltIn(name, options) if name in BUILT_IN else _Function(name, options, settings["rounds"])
    except InputError as error:
        reply({"refusal": str(error)})
        return
    # The secrets include any that the function's file has put in the environment.
    reply({**scorer.about, "files": files, "secrets": known_secrets()})
    for message in map(json.loads, requests):
        with watching_process() as files:
            found = scorer(message)
        reply({**found, "files": files})


if __name__ == "__main__":
    main()
