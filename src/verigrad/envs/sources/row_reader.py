"""Read a row as a task, whether it holds a question or a conversation."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from verigrad.envs.formats.arrow_rows import ClassLabel
from verigrad.envs.sources.choices import READINGS, AnswerKey, Options, read_options, shuffled_options
from verigrad.envs.sources.columns import REPLIES, ColumnLayout
from verigrad.envs.sources.conversations import (
    Messages,
    Turns,
    as_messages,
    as_transcript,
    final_reply,
    has_calls,
    listed_tools,
    read_messages,
    role_of,
    turns_in,
)
from verigrad.problems.verifiers.cells import RowError, as_passage, as_text, from_cell, listed, plain_name, structure_in
from verigrad.problems.verifiers.stated import final_box
from verigrad.types import Task

BROKEN_CHAT = re.compile(r"""\[\{['"](?:role|content|from|value)['"]:""")
# A reply that stops at an opening tag or a colon was written to be continued.
_UNFINISHED = re.compile(r"(?:<\w+>|:)$")
_CLOSING_TAG = re.compile(r"</\w+>")
_LONGEST_PREFILL = 200


def earlier_turns(history: Any) -> Messages:
    """The messages of a history, which may also be pairs of a question and its reply."""
    pairs = from_cell(history)
    if not pairs:
        return []
    if messages := as_messages(pairs):
        return messages
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        return [{"role": "user", "content": as_text(history)}]
    roles = ("user", "assistant")
    return [{"role": role, "content": as_text(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def is_prefill(reply: str, answer: str, *, column: str) -> bool:
    """Whether a conversation's closing reply is a start for the model to continue, and not a solution.

    It more likely is if its `column` is named as a prompt, and not as a whole conversation.
    """
    if _UNFINISHED.search(reply):
        return True
    if not answer or reply == answer:
        return False
    if not plain_name(column).startswith(("message", "conversation")):
        before, found, after = reply.casefold().rpartition(answer.casefold())
        ends_in_answer = found and not before[-1:].isalnum() and not re.search(r"\w", _CLOSING_TAG.sub("", after))
        return not ends_in_answer
    is_cut_short = len(reply) <= _LONGEST_PREFILL and (reply[-1:].isalpha() or reply.endswith(("{", "(", "=")))
    return is_cut_short and " " in reply and answer.casefold() not in reply.casefold()


MAX_LEVEL = 1000

_LEVEL_OF = {
    "": 1,
    "easy": 1,
    "medium": 2,
    "hard": 3,
    **{form.format(n): n for n in range(1, MAX_LEVEL + 1) for form in ("{}", "{}.0", "level {}")},
}
# GSM8K's worked solutions end in one of these.
_LAST_LINE = re.compile(r"#### *(\S.*)|A: *(-?[\d,.]+)")
_SEVERAL_LETTERS = re.compile(r"[A-Z](?:[,;\u3001\uff0c]? ?[A-Z])+")
# In scripts that put no spaces between words, each character counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_MOST_CLASSES_LISTED = 200
# A shorter text may be in the question by chance.
_SHORTEST_REPEAT = 20
_BESIDE_THE_QUESTION = frozenset(
    ("context", "input", "choices", "wrong_options", "system", "history", "prefill", "is_good", "transcript")
)


class Remark(StrEnum):
    HIDDEN = "the answer is hidden, so the row is left out."
    REJECTED = "its label says that the reply is a bad one, so the row has no answer and is left out."
    NO_SUCH_OPTION = "the answer names none of the options, and is kept as it is."


class ParsedRow(NamedTuple):
    """The parts of a task that can make its row faulty."""

    question: str
    # The conversation, if there is one. It ends with the question, or with a prefill after that.
    messages: Messages | None
    answer: str
    # Any working that stood beside the answer.
    working: str | None = None
    also_accepted: Sequence[str] = ()
    remark: Remark | None = None
    # Why the answer could be either of two options, for all that the rows so far have shown.
    doubt: str | None = None
    # The messages after the question, if the row is solved in an episode.
    transcript: Messages | None = None


class RowReader:
    """Reads the rows of one source, and holds what they share. `shown` are the columns that the prompt names.

    With `whole_episodes`, a conversation's question is its first user message, and not its last.
    """

    def __init__(
        self,
        mapping: Mapping[str, str],
        category: str,
        *,
        needs_question: bool = True,
        shown: Sequence[str] = (),
        whole_episodes: bool = False,
    ) -> None:
        self._whole_episodes = whole_episodes
        self.mapping = mapping
        self._category = category
        self._needs_question = needs_question
        self.shown = shown
        self._key = AnswerKey(next((role for role in mapping if role in READINGS), None))
        # Whether a list in the answer's cell holds answers that are each right, and is not itself the answer.
        self.lists_alternatives = "answer_any_of" in mapping
        self._layouts: dict[tuple[str, ...], ColumnLayout] = {}

    def layout(self, row: Mapping[str, Any]) -> ColumnLayout:
        columns = tuple(row)
        if columns not in self._layouts:
            self._layouts[columns] = ColumnLayout(row, self.mapping, self.shown)
        return self._layouts[columns]

    def answer_as_written(self, row: Mapping[str, Any]) -> Any:
        """The answer's cell, untouched, or None if the row has none."""
        return self.layout(row).parts(row).get("answer")

    def survey(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Learn from all the rows how their answers count the options. A faulty row is named when it is read."""
        for row in rows:
            with suppress(RowError):
                self.parse_row(row)

    def parse_row(self, row: Mapping[str, Any]) -> ParsedRow:
        """Parse a row, and leave any doubt about its answer open."""
        layout = self.layout(row)
        return self.parse(layout.parts(row), layout, may_guess=False)

    def read(self, row: Mapping[str, Any]) -> Task:
        """The task in a row. `id` is empty if the row has none."""
        layout = self.layout(row)
        parts = layout.parts(row)
        found = self.parse(parts, layout)
        steps = parts.get("reasoning_steps")
        if found.transcript and layout.with_tools:
            row = {**row, "tools": listed_tools(row[layout.with_tools])}
        if found.also_accepted:
            row = {"also_accepted": list(found.also_accepted), **row}
        return {
            "id": as_text(parts.get("id")),
            "question": found.question,
            "answer": found.answer,
            "category": self.category(parts),
            "difficulty": level_of(parts.get("difficulty")) or 1,
            "reasoning_steps": (steps and ("\n".join(listed(steps)) or as_text(steps))) or found.working,
            "messages": found.messages,
            "row": row,
            **({"transcript": found.transcript} if found.transcript else {}),
        }

    def category(self, parts: Mapping[str, Any]) -> str:
        cell = parts.get("category")
        return (_class_name(cell) if isinstance(cell, ClassLabel) else as_text(cell)) or self._category

    def parse(self, parts: Mapping[str, Any], layout: ColumnLayout, *, may_guess: bool = True) -> ParsedRow:
        asked, cell = parts.get("question"), parts.get("answer")
        # Most rows are no more than this, and a file may have millions.
        is_text = isinstance(asked, str) and asked[:1].isalnum()
        is_value = type(cell) is int or (isinstance(cell, str) and not cell.startswith(("[", "{")))
        if is_text and is_value and _BESIDE_THE_QUESTION.isdisjoint(parts):
            return ParsedRow(as_text(asked), None, *split_answer(cell))

        stem = asked if is_text else structure_in(asked)
        if isinstance(stem, dict) and "stem" in stem:
            asked = stem["stem"]
            parts = {"choices": stem.get("choices"), **parts}
        transcript = None
        if episode := self._episode_in(asked, parts, layout):
            question, turns, transcript = episode
            reply: str | None = final_reply(transcript)
            if turns_in([cell] if isinstance(cell, dict) else cell):
                cell = None
        else:
            question, turns, reply = (as_text(asked), None, None) if is_text else _asked(asked)
        # A passage with options to go on with asks its own question.
        needs_no_question = "question" not in parts and parts.get("choices") and parts.get("context")
        if self._needs_question and not (question or needs_no_question):
            raise RowError("the question is empty." if "question" in parts else layout.lack_of("question"))
        if "context" in parts or "input" in parts:
            question = _with_context(question, parts, layout)

        prefill = as_text(parts["prefill"]) if "prefill" in parts else ""
        is_good = parts.get("is_good") if reply or transcript or "reply" in parts else None
        if transcript and is_good is not False:
            cell = reply if is_good or cell in (None, "") else cell
        elif is_good is not None:
            cell = parts.get("reply", reply) if is_good else None
        elif reply and is_prefill(reply, split_answer(cell)[0], column=layout.column_of("question")):
            prefill = reply
        elif cell is None:
            cell = reply

        found = self._answered(question, cell, parts, layout.column_of("answer") or "NAME")
        if found.doubt and may_guess:
            self._key.guess(found.doubt)
        if is_good is False:
            found = found._replace(remark=Remark.REJECTED)
        if turns is not None or prefill or "system" in parts or "history" in parts:
            found = found._replace(messages=_conversation(turns, found.question, prefill, parts))
        return found._replace(transcript=transcript) if transcript else found

    def _episode_in(
        self, asked: Any, parts: Mapping[str, Any], layout: ColumnLayout
    ) -> tuple[str, Messages | None, Messages] | None:
        """The question, any turns before it and the transcript after it, or None for a row that has no transcript."""
        own, is_chat = turns_in(asked), True
        if own is None:
            if isinstance(asked, list | dict | bytes) or not as_text(asked):
                return None
            own, is_chat = [{"role": "user", "content": asked}], False
        rest = _continuation(own, parts, layout, is_episode=self._whole_episodes)
        if rest and role_of(rest[0]) in ("system", "user"):
            if _users(own) and read_messages([own[_users(own)[-1]]])[0] not in read_messages(rest):
                raise RowError("the row has a question and a whole conversation, which does not ask that question.")
            own, rest, is_chat = rest, [], True
        if not (rest or has_calls(own) or self._whole_episodes or (is_chat and layout.with_tools)):
            return None

        messages = read_messages([*own, *rest])
        if not _users(own):
            raise RowError("the conversation has no user's message.")
        # Any user's message in the continuation is an environment's reply, and no question.
        start = _users(messages)[0 if self._whole_episodes else len(_users(own)) - 1]
        after = messages[start + 1 :]
        is_one_reply = len(after) == 1 and after[0]["role"] == "assistant" and not has_calls(after)
        # Beside tools, a reply with no call is an episode too. If it listed none, its prompt would give that away.
        is_episode = "transcript" in parts or self._whole_episodes or layout.with_tools
        if not after or (is_one_reply and not is_episode):
            return None
        if any(turn.get("weight") == 0 for turn in [*own, *rest][_users(own)[0 if self._whole_episodes else -1] :]):
            raise RowError("a message after the question has `weight: 0`, but all the assistant's turns are taught.")
        solved_in = layout.with_transcripts | ({layout.column_of("question")} if len(after) > len(rest) else set())
        for name in self.shown:
            if plain_name(name.partition(".")[0]) in map(plain_name, solved_in):
                raise RowError(f"{{{name}}} in prompt.question would show the model how the task is solved.")
        return messages[start]["content"], messages[:start] if is_chat else None, as_transcript(after)

    def _answered(self, question: str, cell: Any, parts: Mapping[str, Any], column: str) -> ParsedRow:
        """Read the answer. Any options go into the question, and the answer is then the letter of one."""
        if column == "reward_model.ground_truth" and isinstance(cell, dict) and cell.keys() == {"target"}:
            # As verl's search tasks list their right answers.
            cell, column = cell["target"], "targets"
        options = read_options(parts["choices"], question) if "choices" in parts else None
        if options is None and "wrong_options" in parts:
            options = shuffled_options(question, split_answer(cell)[0], parts["wrong_options"])
        if options is None:
            is_plural = plain_name(column).endswith(("answers", "targets", "ideal"))
            return _free_answer(question, cell, self.lists_alternatives or is_plural)

        question = options.added_to(question)
        answer, working = split_answer(cell)
        if options.marked and (not answer or answer in options.texts):
            first, *others = map(options.letter, options.marked)
            return ParsedRow(question, None, first, working, others)
        if answer == "-1" and answer not in options.texts:
            return ParsedRow(question, None, "", remark=Remark.HIDDEN)
        if not answer:
            return ParsedRow(question, None, "")
        place = _place_of_class(cell, options) if isinstance(cell, ClassLabel) else None
        if place is not None:
            return ParsedRow(question, None, options.letter(place))

        letters = []
        doubt = None
        for named in _named_options(cell, answer, options):
            place, own_doubt = self._key.find(named, options, column)
            if place is None:
                return ParsedRow(question, None, answer, working, remark=Remark.NO_SUCH_OPTION)
            letters.append(options.letter(place))
            doubt = doubt or own_doubt
        return ParsedRow(question, None, ", ".join(sorted(letters)), working, doubt=doubt)


def _users(turns: Turns) -> list[int]:
    return [place for place, turn in enumerate(turns) if role_of(turn) == "user"]


def _continuation(own: Turns, parts: Mapping[str, Any], layout: ColumnLayout, *, is_episode: bool) -> Turns:
    """The turns that another column adds to those of the question's, or a whole conversation that it holds."""
    if parts.get("transcript") not in (None, "", []):
        turns = turns_in(parts["transcript"])
        if not turns:
            cause = f"the transcript should be messages with a role and content, not {parts['transcript']!r:.60}."
            raise RowError(cause)
        return turns
    cell = parts.get("reply", parts.get("answer"))
    turns = turns_in([cell] if isinstance(cell, dict) else cell) or []
    is_asked_again = is_episode and role_of(own[-1]) == "user" and len(_users(own)) > 1
    awaits_reply = is_asked_again or role_of(own[-1]) == "tool"
    if turns:
        return turns if is_episode or awaits_reply or has_calls(turns) else []
    is_reply = is_asked_again or "reply" in parts or plain_name(layout.column_of("answer")) in REPLIES
    return [{"role": "assistant", "content": cell}] if awaits_reply and is_reply and as_text(cell) else []


def _place_of_class(label: ClassLabel, options: Options) -> int | None:
    """Find the option that says a class's name. Or else, with a class for each option, they are in one order."""
    name = _class_name(label)
    if len(name) > 1 and name in options.texts:
        return options.texts.index(name)
    return int(label) if name and len(label.names) == len(options.texts) else None


def _named_options(cell: Any, answer: str, options: Options) -> list[Any]:
    """What stands for each option that the answer names. A number among texts stays one, as an index is stored."""
    if type(cell) is int:
        return [answer if options.are_numbers else cell]
    if isinstance(cell, ClassLabel):
        return [_class_name(cell)]
    several = structure_in(cell)
    if isinstance(several, list) and several and answer not in options.texts and not as_messages(several):
        return several
    if _SEVERAL_LETTERS.fullmatch(answer) and answer.casefold() not in map(str.casefold, options.texts):
        letters = re.findall("[A-Z]", answer)
        # A word in capitals is seldom in the alphabet's order.
        if letters == sorted(set(letters)) or not answer.isalpha():
            return letters
    return [answer]


def _free_answer(question: str, cell: Any, lists_alternatives: bool) -> ParsedRow:
    """The answer to a question without options: a class's name, the first of several right ones, or the cell."""
    if isinstance(cell, ClassLabel):
        if len(cell.names) <= _MOST_CLASSES_LISTED:
            question += f"\nAnswer with one of: {', '.join(cell.names)}."
        name = _class_name(cell)
        return ParsedRow(question, None, name, remark=None if name else Remark.HIDDEN)
    accepted = _right_answers(structure_in(cell), lists_alternatives)
    if accepted is not None:
        return ParsedRow(question, None, accepted[0] if accepted else "", also_accepted=accepted[1:])
    return ParsedRow(question, None, *split_answer(cell))


def _right_answers(value: Any, lists_alternatives: bool) -> list[str] | None:
    """The texts in a cell that lists every right answer, or None if the cell is one answer."""
    if isinstance(value, dict):
        fields = {plain_name(str(key)): item for key, item in value.items()}
        if {"value", "aliases"} <= fields.keys():
            value, lists_alternatives = [fields["value"], *listed(fields["aliases"])], True
        elif "answer_start" in fields or lists_alternatives:
            value, lists_alternatives = fields.get("text"), True
    if not (lists_alternatives and isinstance(value, list)) or as_messages(value):
        return None
    # Records without a text, such as tool calls, are the parts of one answer.
    if any(isinstance(item, dict) and "text" not in item for item in value):
        return None
    texts = (as_text(item["text"] if isinstance(item, dict) else item) for item in value)
    return list(dict.fromkeys(filter(None, texts)))


def _class_name(label: ClassLabel) -> str:
    return label.names[label] if 0 <= label < len(label.names) else ""


def _asked(value: Any) -> tuple[str, Messages | None, str | None]:
    """The question, the turns before it if it is in a conversation, and the assistant's reply if that follows."""
    if messages := as_messages(value):
        reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        if not messages or messages[-1]["role"] != "user":
            raise RowError("the conversation does not end with a user's message, or with the reply to one.")
        return messages[-1]["content"], messages[:-1], reply
    if isinstance(value, list | dict | bytes) or (isinstance(value, str) and BROKEN_CHAT.match(value)):
        raise RowError(f"the question should be text, or messages with a role and content, not {value!r:.60}.")
    return as_text(value), None, None


def _with_context(question: str, parts: Mapping[str, Any], layout: ColumnLayout) -> str:
    """Passages, the question and an instruction's input, as paragraphs. None is said twice."""
    paragraphs = []
    for column, cell in zip(layout.columns_of("context"), parts.get("context", ()), strict=True):
        passage = as_passage(cell)
        is_repeat = passage == question or (len(passage) >= _SHORTEST_REPEAT and passage in question)
        # Sets for fine-tuning have the whole exchange in `text`, with its answer.
        is_exchange = plain_name(column) == "text" and bool(question) and question in passage
        if not (is_repeat or is_exchange):
            paragraphs.append(passage)
    return "\n\n".join(filter(None, [*paragraphs, question, as_passage(parts.get("input"))]))


def _conversation(turns: Messages | None, question: str, prefill: str, parts: Mapping[str, Any]) -> Messages | None:
    system = as_text(parts.get("system"))
    history = earlier_turns(parts.get("history"))
    if turns is None and not (system or history or prefill):
        return None
    turns = turns or []
    if turns and turns[0]["role"] == "system":
        own, turns = turns[0]["content"], turns[1:]
        system = own if system in own else f"{system}\n\n{own}"
    opening = [{"role": "system", "content": system}] if system else []
    closing = [{"role": "assistant", "content": prefill}] if prefill else []
    return [*opening, *history, *turns, {"role": "user", "content": question}, *closing]


def level_of(difficulty: Any) -> int | None:
    return _LEVEL_OF.get(as_text(difficulty).lower())


def whole_prompt(question: str, messages: Messages | None) -> str:
    return "\n".join(turn["content"] for turn in messages) if messages else question


def content_key(text: str) -> bytes:
    """A hash that is blind to case, spacing and how accents are encoded, so that such twins fall in one split."""
    plain = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return hashlib.blake2b(plain.encode(errors="replace"), digest_size=8).digest()


def for_table(task: Task) -> Task:
    names = ("messages", "row", "transcript")
    as_json = {name: task[name] and json.dumps(task[name], default=str) for name in names if name in task}
    return task | as_json


def split_answer(value: Any) -> tuple[str, str | None]:
    """The final answer, and the working before it, where one cell holds both."""
    messages = as_messages(value) if isinstance(value, list) else None
    text = messages[-1]["content"] if messages else as_text(value)
    if "\n" in text:
        working, _, last = text.rpartition("\n")
        if match := _LAST_LINE.fullmatch(last):
            return match[1] or match[2], working.strip()
    boxed = final_box(text) if "\\boxed" in text else None
    return (boxed, text) if boxed else (text, None)


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
