"""What a model's chat template does, found by rendering made-up conversations with it.

Every template marks thoughts in its own way. Outside this file they are always between <think> and </think>.
"""

import functools
import inspect
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from verigrad.model.control_tokens import ControlTokens, any_of
from verigrad.problems.verifiers.verdict import END_THINK, THINK, Answer
from verigrad.types import Message
from verigrad.util.errors import InputError, suggest

# A solved example: its question, and the reply or the messages of an episode.
Solved = tuple[str, str | Sequence[Message]]

# What a template is told that today is. Llama 3's templates fall back on this day.
TODAY = datetime(2024, 7, 26)
# transformers passes no function to a template, so a macro hides its `strftime_now`.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(
        f" | replace('%{code}', {json.dumps(TODAY.strftime(f'%{code}'))})"
        for code in ("-d", "-m", *"aAbBcdDeFHIjmMpSTxXyYzZ")
    )
    + " }}{% endmacro %}\n"
)

# In an exported model's template, what precedes this line carries its run's prompt.
OWN_TEMPLATE = "\n{#- verigrad: the model's own template follows. #}\n"

QUESTION, _THOUGHT, CONTENT, _FOLLOW_UP = (f"verigrad{part}" for part in ("Asks", "Thinks", "Says", "AsksAgain"))
# Where a message has its thoughts, and what turns them on, under the names that templates use.
_THOUGHT_FIELDS = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
_THINKING_ON = {"enable_thinking": True, "thinking": True}
# What begins the turns of a prompt that is no chat.
ASKED, ANSWERED = "Question:", "Answer:"


class ThoughtMarks(NamedTuple):
    """What a reply has before and after its thought, with the spaces that the template writes."""

    opening: str
    closing: str
    # What comes before the content of a reply that has no thought: an empty thought, a header, or nothing.
    instead: str = ""

    @property
    def header(self) -> str:
        """What all content comes after, if a reply is made of channels, as gpt-oss's is."""
        header, closing = self.instead.strip(), self.closing.strip()
        return header if header != closing and closing.endswith(header) else ""


# Many templates never write a thought themselves, so these are also looked for in their source and vocabulary.
_KNOWN_MARKS = (
    ThoughtMarks(f"{THINK}\n", f"\n{END_THINK}\n\n"),
    ThoughtMarks("[THINK]", "[/THINK]"),
    ThoughtMarks("<|channel>thought\n", "\n<channel|>"),
)
_ANY_KNOWN_MARK = any_of(mark.strip() for marks in _KNOWN_MARKS for mark in (marks.opening, marks.closing))
# A noncharacter. It stands inside a mark that the model spelled, until it is known whether that lies in a thought.
_SPELLED = "\ufdd1"
_SPELLED_TAG = re.compile(f"<{_SPELLED}(/?think>)")


def template_of(tokenizer: Any) -> "ChatTemplate":
    """A tokenizer's template, which is examined only once. An export's is the one that it was made from."""
    source = tokenizer.chat_template or ""
    source = source.get("default", "") if isinstance(source, dict) else source
    return _examined(tokenizer, source.rpartition(OWN_TEMPLATE)[2])


@functools.lru_cache(maxsize=4)
def _examined(tokenizer: Any, source: str) -> "ChatTemplate":
    return ChatTemplate(tokenizer, source)


class ChatTemplate:
    """A tokenizer without a template has one too, with an empty `source`: its vocabulary may still mark thoughts."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self.source = tokenizer, source
        self.clock = _FIXED_CLOCK if "strftime_now" in source else ""
        self._runnable = self.clock + source
        added = tokenizer.added_tokens_decoder
        self._special_ids = {number for number, token in added.items() if token.special}
        # Some vocabularies add plain words and runs of spaces too.
        names = {
            token.content: number
            for number, token in added.items()
            if token.special or re.fullmatch(r"[^\w\s]\S+[^\w\s]", token.content)
        }

        question, reply = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": CONTENT}
        asking = self.attempt([question], add_generation_prompt=True)
        answered = self.attempt([question, reply])
        continued = self.attempt([question, reply, {"role": "user", "content": _FOLLOW_UP}])
        self._drops_text = bool(asking) and QUESTION not in asking
        # What lies between a question and its reply, whether or not the model is to think.
        before_marks = _ANY_KNOWN_MARK.split(asking.partition(QUESTION)[2])[0]
        self._reply_header = _common_start(before_marks, _between(continued, QUESTION, CONTENT))
        # None for a model that has no thoughts.
        self.marks = self._find_marks(
            self.attempt([question, reply | _THOUGHT_FIELDS], **_THINKING_ON), answered, names
        )

        in_marks = "".join(self.marks or ())
        self._mark_names = {number: name for name, number in names.items() if name in in_marks}
        # A turn may end otherwise when it is the last. GLM's ends only where the user's begins.
        after_reply = (answered.partition(CONTENT)[2], _between(continued, CONTENT, _FOLLOW_UP))
        candidates = any_of(name for name in names if name not in in_marks and name in "".join(after_reply))
        ends = filter(None, map(candidates.search, after_reply))
        self.turn_end_names = tuple(dict.fromkeys(end[0] for end in ends))
        self.turn_end_ids = tuple(names[name] for name in self.turn_end_names)
        self._after_last_reply = after_reply[0]

        control = {
            name: number
            for name, number in names.items()
            if number in self._special_ids or (name in asking + continued and not _ANY_KNOWN_MARK.fullmatch(name))
        }
        self.control = ControlTokens(tokenizer, control)
        # For what a tool or an environment says, which may not even spell <think> or </tool_response> as a token.
        self.strict = ControlTokens(tokenizer, names)
        # The answers of a group ask about one prompt, one after another.
        self._read_prompt = functools.lru_cache(maxsize=8)(self._text_and_reply)

    def attempt(self, messages: list[Message], **options: Any) -> str:
        """A made-up conversation as text. If the template refuses it, `encode` will say why for a real one."""
        try:
            return self.apply(messages, options) if self.source else ""
        except InputError:
            return ""

    def apply(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        """A conversation as text. Whatever came from outside must have been escaped."""
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, chat_template=self._runnable, tokenize=False, **options)
            )
        except Exception as error:
            # A template is a program, and may raise anything.
            raise InputError(f"prompt: the model's chat template refuses these messages: {error}") from error

    def _find_marks(self, with_thought: str, without: str, names: Mapping[str, int]) -> ThoughtMarks | None:
        start = QUESTION + self._reply_header
        opening, closing = _between(with_thought, start, _THOUGHT), _between(with_thought, _THOUGHT, CONTENT)
        instead = _between(without, start, CONTENT)
        instead = instead if instead.strip() else ""
        if opening.strip() and closing.strip():
            return ThoughtMarks(opening, closing, instead)
        for known in _KNOWN_MARKS:
            closing = known.closing.strip()
            if known.opening.strip() in self.source or closing in self.source or closing in names:
                return known._replace(instead=instead)
        return None

    @functools.cached_property
    def takes_system(self) -> bool:
        """Whether the template shows a system message."""
        return CONTENT in self.attempt([{"role": "system", "content": CONTENT}, {"role": "user", "content": QUESTION}])

    def closes_turn(self, text: str) -> bool:
        """Whether the token that begins this text closes a turn, and is not the header of the next message."""
        _, end, gap, *others = self.strict.split(text)
        is_followed = bool(others) and not gap.strip() and self.strict.ids[others[0]] in self._special_ids
        return end in self._after_last_reply or is_followed

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Refuse an option that would do nothing, or that would change how the template is called."""
        reserved = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        words = set(re.findall(r"\w+", self.source)) - reserved
        for name in options:
            if name in reserved:
                raise InputError(f"prompt.template_options: '{name}' is not an option that can be set.")
            if name not in words:
                tested = words.intersection(
                    re.findall(r"(\w+)(?: is (?:not )?(?:un)?defined| ?\| ?default)", self.source)
                )
                advice = suggest(name, sorted(tested)) if tested else "Leave it out."
                raise InputError(f"prompt.template_options: the model's chat template has no '{name}'. {advice}")

    # From messages to ids.

    def encode(
        self,
        system: str | None,
        examples: Sequence[Solved],
        turns: Sequence[Message],
        prefill: str,
        options: Mapping[str, Any],
        *,
        strict: bool = False,
    ) -> list[int]:
        """The ids of a prompt. `turns` ends with the question, and `prefill` is the start of the reply.

        Give `strict` if any of the texts has been through `self.strict.escape`.
        """
        if self._drops_text:
            raise InputError(
                "prompt: the model's chat template leaves out a message that is plain text, as some for images do. "
                "Set prompt.chat to false, or give the model a template for text."
            )
        # Templates drop the thoughts of earlier turns. An example is there to show them, so they are put in afterwards.
        withheld: dict[str, tuple[Answer, bool]] = {}
        messages: list[Message] = [{"role": "system", "content": system}] if system else []

        def add(message: Message) -> None:
            answer = self.split(message["content"])
            if message["role"] == "assistant" and answer.thinking:
                message = message | {"content": f"{CONTENT}{len(withheld)}{CONTENT}"}
                withheld[message["content"]] = answer, messages[-1]["role"] == "tool"
            messages.append(message)

        for asked, answered in examples:
            for message in [{"role": "user", "content": asked}, *as_messages(answered)]:
                add(message)
        messages += map(self._as_earlier_turn, turns)
        if prefill:
            add({"role": "assistant", "content": prefill})
        ending = {"continue_final_message": True} if prefill else {"add_generation_prompt": True}
        text = self.apply(self.control.escape(messages), {**self.control.escape(options), **ending})
        for placeholder, (answer, follows_result) in withheld.items():
            before, _, after = text.partition(placeholder)
            # Calls follow a thought at once.
            after = after.lstrip("\n") if strict and not answer.text else after
            text = self._without_empty_thought(before, follows_result) + self._with_marks(answer) + after
        # The template has written whatever special tokens it wants, BOS included.
        return (self.strict if strict else self.control).encode(text)

    def _without_empty_thought(self, text: str, follows_result: bool) -> str:
        """A text that ends where a reply's content begins, without what the template put in place of a thought."""
        assert self.marks
        if follows_result:
            # The header may differ from the one after a question, or be missing.
            opening, closing = (re.escape(mark.strip()) for mark in (self.marks.opening, self.marks.closing))
            bare = re.sub(rf"(?:{opening}\s*)?{closing}\s*\Z", "", text)
            space = self.marks.opening.removesuffix(self.marks.opening.lstrip())
            return text.removesuffix(self.marks.instead) if self.marks.header else bare.removesuffix(space)
        if self._reply_header and self._reply_header in text:
            return text.rpartition(self._reply_header)[0] + self._reply_header
        return text

    def encode_plain(
        self,
        system: str | None,
        examples: Sequence[Solved],
        turns: Sequence[Message],
        question: str,
        prefill: str,
        *,
        strict: bool = False,
    ) -> list[int]:
        """The ids of a prompt that is no chat. `turns` is the conversation before the question."""
        messages = [*(message for _, reply in examples for message in as_messages(reply)), *turns]
        replies = [prefill, *(message["content"] for message in messages if message["role"] == "assistant")]
        is_escaped = strict or any(self.split(reply).thinking for reply in replies)
        escape = self.control.escape if is_escaped else str

        def asked(text: str) -> str:
            return f"{ASKED} {escape(text)}"

        def answered(text: str) -> str:
            # The model imitates these, so a thought is written as in a supervised target.
            answer = self.split(text)
            return ANSWERED + (self._with_marks(answer) if answer.thinking else f" {escape(text)}")

        def written(messages: Sequence[Message], before_answer: str) -> str:
            text = ""
            for message in messages:
                if message["role"] == "assistant":
                    text += before_answer + answered(message["content"])
                elif message["role"] == "tool":
                    text += f"\n{escape(message['content'])}"
                else:
                    text += f"\n\n{asked(message['content'])}"
            return text

        blocks = [asked(text) + written(as_messages(reply), "\n") for text, reply in examples]
        blocks += [written(turns, "\n" if strict else "\n\n").lstrip("\n")] if turns else []
        if prefill:
            blocks.append(f"{asked(question)}\n{answered(prefill)}")
        else:
            blocks.append(f"{asked(question)}\n{ANSWERED}" if blocks else question)
        text = "\n\n".join([escape(system), *blocks] if system else blocks)
        if is_escaped:
            control = self.strict if strict else self.control
            return control.encode_as_text("", add_special_tokens=True) + control.encode(text)
        return self.control.encode_as_text(text, add_special_tokens=True)

    def _as_earlier_turn(self, turn: Message) -> Message:
        """Where the tags are control tokens, they are escaped, and the template could not find the thought to drop."""
        if turn["role"] == "assistant" and END_THINK in self.control.ids:
            return turn | {"content": self.split(turn["content"]).text}
        return turn

    def _with_marks(self, answer: Answer) -> str:
        assert self.marks
        thought = self.marks.opening + self.control.escape(answer.thoughts)
        return thought if answer.is_cut_off else str(thought + self.marks.closing + self.control.escape(answer.text))

    def encode_reply(self, prompt_ids: Sequence[int], text: str, *, chat: bool) -> list[int]:
        """The ids that the model would sample to give this reply, without the token that ends it."""
        if not self.marks:
            return self.control.encode_as_text(text)
        answer, (prompt, begun) = self.split(text), self._read_prompt(tuple(prompt_ids))
        opening = self.marks.opening.rstrip()
        if self._has_open_thought(begun):
            written = self._with_marks(answer._replace(text=answer.text.lstrip()))
            written = written.removeprefix(opening if prompt.endswith(opening.lstrip()) else self.marks.opening)
            # After a prefill, the thought goes on from its last word.
            is_prefilled = answer.thoughts and not (prompt[-1].isspace() or prompt.endswith(opening.lstrip()))
            return self.control.encode(f" {written}" if is_prefilled else written)
        if answer.thinking and chat and begun and _squeezed(self.marks.header or self.marks.closing) in begun:
            if answer.thoughts or answer.is_cut_off:
                raise self._second_thought(begun)
            text = text[: len(text) - len(text.lstrip())] + answer.text
        elif answer.thinking:
            return self.control.encode(self._with_marks(answer))
        return self.control.encode((self.marks.instead if begun == "" else "") + self.control.escape(text))

    def _second_thought(self, begun: str) -> InputError:
        """For an answer that has a thought, after a prompt that has closed one."""
        assert self.marks
        question = [{"role": "user", "content": QUESTION}]
        switches = [
            name
            for name in _THINKING_ON
            if len({self.attempt(question, add_generation_prompt=True, **{name: on}) for on in (True, False)}) > 1
        ]
        if not _squeezed(self.marks.opening + self.marks.closing).endswith(begun):
            advice = "End the task's prefill inside its thought"
        elif switches:
            advice = f"Turn thinking on with `prompt.template_options: {{{switches[0]}: true}}`"
        else:
            advice = "Turn thinking on in prompt.template_options, if the template allows it"
        return InputError(
            f"prompt: an answer to train on has a thought, but its prompt has already closed one. {advice}, "
            "or leave the thoughts out of the answers and prompt.answer."
        )

    # From ids to thoughts and content.

    def split(self, text: str, ids: Sequence[int] = ()) -> Answer:
        """A reply's thoughts and content. To a model that has no thoughts, think tags are text like any other."""
        return Answer.split(text, ids) if self.marks else Answer(text, ids)

    def starts_in_thought(self, prompt_ids: Sequence[int]) -> bool:
        """Whether what is sampled after this prompt is a thought until it is closed."""
        if not self.marks:
            return False
        _, begun = self._read_prompt(tuple(prompt_ids))
        header = _squeezed(self.marks.header)
        return self._has_open_thought(begun) or bool(header and begun is not None and header not in begun)

    def _has_open_thought(self, begun: str | None) -> bool:
        assert self.marks
        opening, closing = _squeezed(self.marks.opening), _squeezed(self.marks.closing)
        return begun is not None and begun.rfind(opening) > begun.rfind(closing)

    def _text_and_reply(self, prompt_ids: tuple[int, ...]) -> tuple[str, str | None]:
        """A prompt's text, and what it has of the reply, without spaces. Plain text may have None."""
        assert self.marks
        text = self._decode(prompt_ids)
        # Decoding does not always give back the spaces around a special token.
        squeezed = _squeezed(self._without_spelled_controls(text, prompt_ids))
        header, opening = _squeezed(self._reply_header), _squeezed(self.marks.opening)
        if header and header in squeezed:
            return text, squeezed.rpartition(header)[2]
        _, is_prefilled, thought = squeezed.rpartition(ANSWERED + opening)
        if is_prefilled and ASKED not in thought:
            return text, opening + thought
        return text, opening if squeezed.endswith(opening) else None

    def _without_spelled_controls(self, text: str, ids: Sequence[int]) -> str:
        """The text of these ids, in which a tool's result cannot pass for the header of a turn or for a mark."""
        is_control = set(self.control.ids.values()).__contains__
        if len(self.control.split(text)) // 2 == sum(map(is_control, ids)):
            return text
        runs = [(is_real, self._decode(list(run))) for is_real, run in itertools.groupby(ids, is_control)]
        # What follows the last control token is the start of the reply.
        return "".join(run if is_real else self.control.escape(run) for is_real, run in runs[:-1]) + runs[-1][1]

    def decode(
        self,
        ids: Sequence[int],
        *,
        in_thought: bool = False,
        keep: Collection[int] = (),
        channel: re.Pattern[str] | None = None,
    ) -> tuple[str, bool]:
        """Sampled ids as text, with think tags for the model's own marks, and without other special tokens.

        `in_thought` is whether they begin inside the model's own marks. With the text comes whether they end there.
        Think tags that the model spells are tags outside those marks, and get a backslash inside.
        The special tokens in `keep` are written out. So is all from where `channel` matches, which ends a thought.
        """
        if keep and not self.marks:
            return self._decode([token for token in ids if token in keep or token not in self._special_ids]), False
        if not self.marks:
            return str(self._tokenizer.decode(ids, skip_special_tokens=True)), False
        marked = ""
        for is_mark, run in itertools.groupby(ids, self._mark_names.__contains__):
            if is_mark:
                marked += "".join(self._mark_names[token] for token in run)
            else:
                own = self._decode([token for token in run if token in keep or token not in self._special_ids])
                marked += self._lookalikes.sub(lambda name: name[0][0] + _SPELLED + name[0][1:], own)
        text = rest = ""
        if channel and (begun := channel.search(marked)):
            marked, rest = marked[: begun.start()] + self.marks.instead, marked[begun.start() :]
        for piece in self._any_mark.split(marked):
            if piece in self._tags:
                text += self._tags[piece]
                in_thought = self._tags[piece] == THINK if self._tags[piece] else in_thought
            elif in_thought:
                text += piece
            else:
                text += _SPELLED_TAG.sub(r"<\1", piece)
        return (text + rest).replace(_SPELLED, "\\"), in_thought

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    @functools.cached_property
    def _tags(self) -> dict[str, str]:
        """What stands for each mark. One of a mark's tokens means nothing by itself."""
        assert self.marks
        tags = dict.fromkeys(self._mark_names.values(), "")
        tags |= {self.marks.opening.strip(): THINK, self.marks.closing.strip(): END_THINK}
        return tags | ({self.marks.header: END_THINK} if self.marks.header else {})

    @functools.cached_property
    def _any_mark(self) -> re.Pattern[str]:
        return any_of(self._tags)

    @functools.cached_property
    def _lookalikes(self) -> re.Pattern[str]:
        """Text that would pass for a mark, though the model did not sample one."""
        return any_of([*self._mark_names.values(), *({THINK, END_THINK} - self._tags.keys())])

    @functools.cached_property
    def longest_mark(self) -> int:
        """The most tokens that it takes to tell that a thought has begun or ended."""
        assert self.marks
        # A token has at least one byte.
        marks = (self.marks.opening.strip(), self.marks.header or self.marks.closing.strip())
        names = any_of(self._mark_names.values())
        return max(len(END_THINK), *(len(names.sub(".", mark).encode()) for mark in marks))


def as_messages(reply: str | Sequence[Message]) -> Sequence[Message]:
    return [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply


def _between(text: str, start: str, end: str) -> str:
    """What lies between the two, or nothing if either is missing."""
    inner, found, _ = text.partition(start)[2].partition(end)
    return inner if found else ""


def _common_start(first: str, second: str) -> str:
    while not second.startswith(first):
        first = first[:-1]
    return first


def _squeezed(text: str) -> str:
    return "".join(text.split())
