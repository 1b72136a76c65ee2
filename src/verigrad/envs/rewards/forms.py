"""Answers to try a reward function on: the forms that it may want them in, and ones that are wrong."""

import ast
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal

from verigrad.problems.verifiers.verdict import Answer

THOUGHT = "Let me see."
_SLOT = "{answer}"
_USUAL = (
    "{answer}",
    "\\boxed{{answer}}",
    f"<think>\n{THOUGHT}\n</think>\n\\boxed{{{_SLOT}}}",
    "<answer>{answer}</answer>",
    f"<think>{THOUGHT}</think>\n<answer>{_SLOT}</answer>",
    f"<think>\n{THOUGHT}\n</think>\n<answer>\n{_SLOT}\n</answer>",
    f"{THOUGHT}</think>\n<answer>{_SLOT}</answer>",
    f"{THOUGHT}\n#### {_SLOT}",
    "Answer: {answer}",
    "The answer is {answer}.",
    "```python\n{answer}\n```",
)
_MOST_FROM_HINTS = 30
_MOST_NEAR_MISSES = 8
_LONGEST_LITERAL = 120
_TAG = re.compile(r"<[\w|]+>|</[\w|]+>|\[/?[A-Z_]{3,}\]")
_GROUP = re.compile(r"(?<!\\)\((?!\?[:=!a-z]|\?<)(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[]|\([^()]*\))*\)")
_NUMBER = re.compile(r"-?\d{1,30}(?:\.\d{1,30})?")
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}


def written(form: str, answer: str) -> Answer:
    return as_answer(form.replace("{reasoning_steps}", THOUGHT).replace(_SLOT, answer).strip())


def as_answer(text: str) -> Answer:
    """The text as an answer, with about as many ids as a tokenizer would give, since no model is loaded."""
    return Answer(text, list(text.encode(errors="replace")[::4]))


def likely_forms(stated: str, code: str, instructions: Iterable[str]) -> list[str]:
    """The pipeline's own form, the usual ones, and those that the function's code and the prompt hint at."""
    constants = (node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant))
    literals = [each for each in constants if isinstance(each, str)]
    tags = list(dict.fromkeys(_TAG.findall("\n".join([*literals, *instructions]))))
    hinted = dict.fromkeys([*_in_tags(tags), *filter(None, map(_from_pattern, literals)), *_after_markers(literals)])
    # Of a thinking model's answer, a function gets only the content.
    content = Answer.split(stated).text
    return list(dict.fromkeys([stated, *_USUAL, *list(hinted)[:_MOST_FROM_HINTS], content or stated]))


def _in_tags(tags: list[str]) -> Iterator[str]:
    """The answer in each pair of tags, after a thought in each of the others."""
    closing = {tag: (f"{tag[0]}/{tag[1:]}", re.sub("start|begin", "end", tag)) for tag in tags}
    pairs = [(tag, end) for tag in tags for end in closing[tag] if end != tag and end in tags]
    for last in reversed(pairs):
        for gap in ("", "\n"):
            others = [f"{start}{gap}{THOUGHT}{gap}{end}{gap}" for start, end in pairs if (start, end) != last]
            yield f"{''.join(others)}{last[0]}{gap}{_SLOT}{gap}{last[1]}"


def _from_pattern(pattern: str) -> str | None:
    """Text that a simple regular expression matches, with the answer as its last group."""
    groups = list(_GROUP.finditer(pattern)) if len(pattern) <= _LONGEST_LITERAL else []
    if not groups or not re.search(r"[*+?\\\[]", groups[-1][0]):
        return None

    def as_text(part: str) -> str:
        part = re.sub(r"\(\?[a-z]+\)|(?<!\\)[$^]|\\b|\\?[^\\]\?(?<![*+]\?)", "", _GROUP.sub(THOUGHT, part))
        part = re.sub(r"\\s[*+]?\??", " ", re.sub(r"(?:\.|\[\\s\\S\])[*+]\??", THOUGHT, part))
        return re.sub(r"\\(.)", r"\1", part.replace("\\n", "\n"))

    return as_text(pattern[: groups[-1].start()]) + _SLOT + as_text(pattern[groups[-1].end() :])


def _after_markers(literals: list[str]) -> Iterator[str]:
    for literal in literals:
        is_marker = literal.endswith((" ", ":", "=")) or literal.isupper() or re.fullmatch(r"[#=>*@-]{2,}", literal)
        if is_marker and literal.strip() and len(literal) <= 30:
            yield f"{literal.rstrip()} {_SLOT}"


def near_misses(answer: str) -> list[str]:
    """The answer with one of its words changed, for words all over it."""
    words = list(re.finditer(r"[A-Za-z0-9]+", answer))
    chosen = words[:: -(-len(words) // _MOST_NEAR_MISSES)] if words else []
    misses = [answer[: word.start()] + _changed(word[0]) + answer[word.end() :] for word in chosen]
    return list(dict.fromkeys([_changed(answer), *misses]))


def _changed(answer: str) -> str:
    """The answer with its last digit or letter changed."""
    if answer.lower() in _OPPOSITES:
        return _OPPOSITES[answer.lower()]
    for position in reversed(range(len(answer))):
        for alphabet in ("0123456789", "ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz"):
            if (index := alphabet.find(answer[position])) >= 0:
                return answer[:position] + alphabet[index - 1 if index else 1] + answer[position + 1 :]
    return f"{answer}x"


def far_miss(answer: str) -> str:
    """An answer of the same kind that has little in common with this one."""
    if _NUMBER.fullmatch(answer):
        return f"{abs(Decimal(answer)) * 7 + 346:f}"
    if len(answer) <= 3 or answer.lower() in _OPPOSITES:
        return _changed(answer)
    return re.sub(r"\d", lambda digit: str((int(digit[0]) + 4) % 9 + 1), answer) if re.search(r"\d", answer) else "quux"
