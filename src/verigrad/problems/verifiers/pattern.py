"""The `regex` verifier.

Without a `pattern`, each task's answer is its own. A pattern's group named `answer` picks out the text to compare with
the task's answer. Any other pattern must match the whole of the stated answer.
"""

import re
from collections.abc import Mapping
from typing import Any

from verigrad.problems.verifiers import exact, hedges
from verigrad.problems.verifiers.stated import accepted_answers, answer_texts, reply_of
from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.types import Verdict
from verigrad.util.errors import InputError

_MARKUP = "*`$\"' "


def prepare(pattern: Any = None) -> dict[str, Any]:
    try:
        return {"pattern": None if pattern is None else re.compile(str(pattern))}
    except re.error as error:
        raise InputError(f"The regex verifier's pattern '{pattern}' is not valid: {error}.") from error


def verify(task: Mapping[str, Any], completion: str, *, pattern: re.Pattern[str] | None = None) -> Verdict:
    if pattern and "answer" in pattern.groupindex:
        return _verify_group(task, completion, pattern)
    pattern = pattern or re.compile(accepted_answers(task)[0])
    reply = reply_of(completion)
    if not reply:
        return malformed("The answer is empty.")
    texts = answer_texts(reply, lambda text: _matched(text, pattern))
    # The pattern may spell out a marker or a box itself.
    matches = {reply} if len(texts) == 1 and pattern.fullmatch(reply) else {_matched(text, pattern) for text in texts}
    match = matches.pop()
    if match is None or matches:
        return wrong("The answer does not match the pattern, or is one of several.", " or ".join(texts))
    return right("The answer matches.", match)


def _matched(text: str, pattern: re.Pattern[str]) -> str | None:
    """All of the text, its first line or its first sentence, whichever matches and has no second guess after it."""
    for part in (text, text.partition("\n")[0], hedges.first_sentence_of(text)):
        for answer in (part.strip(), part.strip().removesuffix(".").strip(_MARKUP)):
            if pattern.fullmatch(answer) and not hedges.is_hedged(text[len(part) :], answer):
                return answer
    return None


def _verify_group(task: Mapping[str, Any], completion: str, pattern: re.Pattern[str]) -> Verdict:
    text = completion if "think>" in pattern.pattern else completion.rpartition("</think>")[2]
    matches = pattern.finditer(text)
    first, second = next(matches, None), next(matches, None)
    if not first:
        return malformed(f"The answer should have the form {pattern.pattern}")
    if _is_one_of_several(first, second):
        return wrong("Give one answer, without alternatives.", text.strip())
    return exact.verify(task, first["answer"] or "")


def _is_one_of_several(first: re.Match[str], second: re.Match[str] | None) -> bool:
    text = first.string
    if hedges.guess_before(text[: first.start()]):
        return True
    for guess in hedges.second_guesses(text[first.end() :]):
        match = first.re.match(guess)
        if (match["answer"] if match else hedges.bare_phrase(guess)) not in (None, first["answer"]):
            return True
    if not second or second["answer"] == first["answer"]:
        return False
    words_between = re.findall(r"[^\W\d]+", text[first.end() : second.start()])
    return words_between in ([], ["and"])
