"""The process of a verifier. It reads its settings and then one request a line, and answers each in JSON."""

import io
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from verigrad.envs.rewards.functions import RewardFunction
from verigrad.envs.rewards.outages import NetworkUse
from verigrad.envs.rewards.protocol import Calling, Reply, judged_by
from verigrad.problems.verifiers import BUILT_IN, load_built_in
from verigrad.problems.verifiers.verdict import Answer
from verigrad.util.errors import InputError
from verigrad.util.redaction import known_secrets, redact, remember
from verigrad.util.user_code.file_use import expect_data_files, watching_process


class _RedactedStream(io.TextIOWrapper):
    """The run redacts what it is sent too, but cannot know a key that a call has only just loaded."""

    def write(self, text: str) -> int:
        super().write(redact(text))
        return len(text)


def _take_standard_streams() -> tuple[TextIO, TextIO]:
    """For the requests and replies alone. What a verifier prints goes to standard error."""
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr = _RedactedStream(sys.stderr.buffer, errors="backslashreplace", line_buffering=True)
    return requests, replies


class _BuiltIn:
    takes_groups = False

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self._verifier = load_built_in(name, options)
        self.parameters: dict[str, bool] = {}
        self.literals: list[str] = []
        self.network = NetworkUse()

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling, *, watch: bool) -> Reply:
        return judged_by(self._verifier, task, answers, calling)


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
            scorer = _BuiltIn(name, options) if name in BUILT_IN else RewardFunction(name, options, settings["rounds"])
    except InputError as error:
        reply({"refusal": str(error)})
        return
    about = {"takes_groups": scorer.takes_groups, "parameters": scorer.parameters, "literals": scorer.literals}
    # The secrets include any that the function's file has put in the environment.
    reply({**about, "files": files, "secrets": known_secrets()})
    for request in map(json.loads, requests):
        answers = [Answer(*answer) for answer in request["answers"]]
        attempts = scorer.network.attempts
        with watching_process() as files:
            found = scorer(request["task"], answers, Calling(*request["calling"]), watch=request["watch"])
        reply({"reply": found, "has_connected": scorer.network.attempts > attempts, "files": files})


if __name__ == "__main__":
    main()
