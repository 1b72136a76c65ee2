"""Turn tasks and answers into token ids, and ids back into text, for sampling, training and evaluation alike."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

from verigrad.config.text_settings import TextSettings
from verigrad.model.chat_template import ChatTemplate, Solved, template_of
from verigrad.model.fast.prefix_tree import shared_length
from verigrad.model.plain_calls import RESULT, describe_tools, transcript_text, turn_text
from verigrad.model.sampler import Limits
from verigrad.model.tool_calls import by_name, calls_of, read_schemas
from verigrad.model.tool_forms import OwnForm
from verigrad.model.turns import Turn, Turns
from verigrad.problems.verifiers.verdict import END_THINK, THINK, Answer
from verigrad.types import Completion, Message, Task
from verigrad.util.errors import InputError
from verigrad.util.hashing import derive_seed

# A model that is asked for think tags may leave its own marks empty first. That is one thought, and not two.
_EMPTY_BEFORE_A_THOUGHT = re.compile(rf"\A\s*{THINK}\s*{END_THINK}\s*(?={THINK})")
_MADE_UP_RESULT = f"\n{RESULT}"


class PromptTooLongError(InputError):
    pass


class Conversation(NamedTuple):
    """What a prompt is made of, with any tools and calls in the form that the model is shown."""

    system: str | None
    solved: Sequence[Solved]
    # They end with the question.
    turns: Sequence[Message]
    options: Mapping[str, Any]


class Renderer:
    """Decides which ids a model gets for a task. It needs the tokenizer, and no weights."""

    def __init__(
        self,
        config: TextSettings,
        examples: Sequence[Task],
        tokenizer: Any,
        context_length: int | None,
        end_token_ids: Collection[int] = (),
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """`tools` are JSON schemas, as transformers' `get_json_schema` gives them."""
        self.context_length, self.tools = context_length, list(tools)
        self._episode_examples = [row for row in examples if row["source"] == config.episodes.examples]
        self.prompt, self.examples, self.tokenizer = config.prompt, examples, tokenizer
        self._end_token_ids = end_token_ids
        self.limits = Limits(config.sampler.max_new_tokens, config.sampler.min_new_tokens, tuple(config.sampler.stop))
        if tools and not (self.prompt.chat and template_of(tokenizer).source):
            # Nothing ends a turn of plain text, so the model would go on to make up the result.
            self.limits = replace(self.limits, stop=(*self.limits.stop, _MADE_UP_RESULT))
        self.room_for_prompts = None if context_length is None else context_length - self.limits.max_new_tokens
        # By task id, prompts to use in place of those that the tasks give.
        self.fixed_prompts: Mapping[str, tuple[int, ...]] = {}

    @cached_property
    def _template(self) -> ChatTemplate:
        return template_of(self.tokenizer)

    @cached_property
    def _turns(self) -> Turns:
        return Turns(self._template, self.prompt, self.limits.stop)

    def tools_of(self, task: Task) -> list[Mapping[str, Any]]:
        """The schemas of the tools that a task's prompt lists: the pipeline's, or else those of its transcript."""
        if self.tools or not (task.get("transcript") and task.get("row")):
            return self.tools
        with _naming(task):
            return read_schemas(json.loads(task["row"]).get("tools"))

    def prompt_ids(self, task: Task) -> tuple[int, ...]:
        if self.fixed_prompts:
            return self.fixed_prompts[task["id"]]
        ids = self.encode(task, self.prompt.asked(task), self.solved_examples(task))
        if self.room_for_prompts is not None and len(ids) > self.room_for_prompts:
            longest = self.limits.max_new_tokens
            raise PromptTooLongError(
                f"{task['source']}, task {task['id']}: a prompt of {len(ids)} tokens and an answer of "
                f"{longest} do not fit the model's {self.room_for_prompts + longest}. "
                f"Lower prompt.examples or sampler.max_new_tokens, or shorten the question {task['question']!r:.60}."
            )
        return ids

    def room_after(self, prompt: Sequence[int], max_tokens: int | None) -> int | None:
        """The most tokens that an episode may have after this prompt, or None if nothing limits them."""
        in_context = self.context_length and self.context_length - len(prompt)
        return min(filter(None, (max_tokens, in_context)), default=None)

    def solved_examples(self, task: Task) -> list[Solved]:
        """The question of each, and its reply or the messages of its episode."""
        prompt = self.prompt
        own = [row for row in self.examples if row["source"] == task["source"]]
        # Only a retention set has more.
        if len(own) > prompt.examples:
            own = Random(derive_seed("examples", task["question"])).sample(own, prompt.examples)
        return [(prompt.asked(row), self._solution(row)) for row in self._episode_examples or own]

    def _solution(self, row: Task) -> str | list[Message]:
        """It starts with its prefill, as the model's own reply will."""
        _, prefill = around_question(row)
        if not row.get("transcript"):
            return f"{prefill} {self.prompt.answered(row)}".strip()
        first, *rest = json.loads(row["transcript"])
        # An environment's last words would run into the next question.
        while rest and rest[-1]["role"] != "assistant":
            rest.pop()
        return [first | {"content": f"{prefill} {first.get('content') or ''}".strip()}, *rest]

    def encode(self, task: Task, question: str, solved: Sequence[Solved]) -> tuple[int, ...]:
        """A prompt's ids, with `question` as the user's last message in the task's conversation."""
        turns, prefill = around_question(task)
        system, chat, options = self.prompt.system, self.prompt.chat, self.prompt.template_options
        episodes = [message for _, reply in solved if not isinstance(reply, str) for message in reply]
        if episodes or self.tools_of(task) or any(map(_is_about_tools, turns)):
            return tuple(self._encode_with_episodes(task, question, solved))
        ids = encode_prompt(
            self.tokenizer, question, solved, system, chat=chat, turns=turns, prefill=prefill, options=options
        )
        return tuple(ids)

    def _encode_with_episodes(self, task: Task, question: str, solved: Sequence[Solved]) -> list[int]:
        template, (_, prefill) = self._template, around_question(task)
        system, solved, turns, options = self.conversation(task, question, solved)
        if self._turns.is_chat:
            return template.encode(system, solved, turns, prefill, options, strict=True)
        return template.encode_plain(system, solved, turns[:-1], question, prefill, strict=True)

    def conversation(self, task: Task, question: str, solved: Sequence[Solved]) -> Conversation:
        template, schemas = self._template, self.tools_of(task)
        options: Mapping[str, Any] = self.prompt.template_options
        template.check_options(options)
        (turns, _), system, tools = around_question(task), self._system_of(task), by_name(schemas)

        def shown(messages: Sequence[Message]) -> list[Message]:
            form = self._turns.form if any(map(_is_about_tools, messages)) else self._turns.plain
            return form.messages(messages, tools)

        def as_played(messages: Sequence[Message]) -> list[Message]:
            return shown([each if each["role"] == "assistant" else template.strict.escape(each) for each in messages])

        with _naming(task):
            solved = [(asked, reply if isinstance(reply, str) else as_played(reply)) for asked, reply in solved]
            turns = turns[1:] if turns and turns[0]["role"] == "system" else turns
            turns = shown([*turns, {"role": "user", "content": question}])
        if tools and isinstance(self._turns.form, OwnForm):
            options = {**options, "tools": schemas}
        elif tools and (template.takes_system or not self._turns.is_chat):
            system = "\n\n".join(filter(None, [system, describe_tools(tools)]))
        elif tools and solved:
            solved = [(f"{describe_tools(tools)}\n\n{solved[0][0]}", solved[0][1]), *solved[1:]]
        elif tools:
            turns[0]["content"] = f"{describe_tools(tools)}\n\n{turns[0]['content']}"
        return Conversation(system, solved, turns, options)

    def _system_of(self, task: Task) -> str | None:
        own = own_system(task)
        return self.prompt.system if own is None else own

    def question_start(self, prompt: Sequence[int]) -> int:
        """Where a prompt leaves the system message and the solved examples, which no asker can change."""
        return min(len(prompt) - 1, max(shared_length(prompt, beginning) for beginning in self._beginnings))

    @cached_property
    def _beginnings(self) -> list[tuple[int, ...]]:
        blanks = [{"source": source, "question": ""} for source in {None, *(row["source"] for row in self.examples)}]
        return [self.encode(task, self.prompt.asked(task), self.solved_examples(task)) for task in blanks]

    def reply_to(self, prompt: Sequence[int], completion: Completion) -> str:
        """An answer as text. Its thoughts are between think tags, also where the prompt wrote the first of them."""
        return self._reply_to(prompt, completion)

    def _reply_to(self, prompt: Sequence[int], completion: Completion, **decoding: Any) -> str:
        in_thought = self._template.starts_in_thought(prompt)
        text = self.text_of(completion, in_thought=in_thought, **decoding)
        text = THINK + text if in_thought and not text.lstrip().startswith(THINK) else text
        return _EMPTY_BEFORE_A_THOUGHT.sub("", text) if self._template.marks else text

    def text_of(self, completion: Completion, *, in_thought: bool = False, **decoding: Any) -> str:
        """The text of the sampled ids alone."""
        ids = completion.ids[:-1] if completion.stop_reason == "end_token" else completion.ids
        return self._template.decode(ids, in_thought=in_thought, **decoding)[0]

    def split(self, reply: str, ids: Sequence[int] = ()) -> Answer:
        """The thoughts and the content of a reply."""
        return self._template.split(reply, ids)

    def completion_of(self, task: Task, answer: str) -> Completion:
        """A given answer as if it had been sampled, cut to the length limit."""
        _, prefill = around_question(task)
        ends, limit = self._end_token_ids, self.limits.max_new_tokens
        prompt = self.prompt_ids(task) if self._template.marks else ()
        ids = encode_answer(
            self.tokenizer, ends, answer, chat=self.prompt.chat, after_prefill=bool(prefill), prompt=prompt
        )
        return Completion(ids[:limit], [], "end_token" if len(ids) <= limit and ids[-1] in ends else "length")

    def read_turn(self, task: Task, before: Sequence[int], completion: Completion) -> Turn:
        """A sampled turn's text and calls. `before` is the prompt, or for a later turn what `between_turns` gave."""
        if tools := by_name(self.tools_of(task)):
            form = self._turns.form
            text = self._reply_to(before, completion, keep=form.mark_ids, channel=form.channel)
            turn = self._turns.read(text if self._turns.is_chat else text.removesuffix(_MADE_UP_RESULT), tools)
            if turn.calls or not form.mark_ids:
                return turn
        text = self.reply_to(before, completion)
        return Turn(text, text, [])

    def between_turns(self, task: Task, completion: Completion, replies: Sequence[Message]) -> list[int]:
        """The ids from a sampled turn to the model's next: any end token that it lacks, the replies and a header."""
        return self._turns.between(self._system_of(task), completion, replies)

    def episode_of(self, task: Task, transcript: Sequence[Message]) -> tuple[list[int], list[bool]]:
        """The ids of a given episode as if it had been played, and which are the model's own. Nothing is cut.

        Messages after the model's last turn are left out.
        """
        ids: list[int] = []
        sampled: list[bool] = []
        before: Sequence[int] = self.prompt_ids(task) if self._template.marks else ()
        own: list[int] = []
        replies: list[Message] = []
        with _naming(task):
            if not transcript or transcript[0]["role"] != "assistant":
                raise InputError("a transcript must begin with a turn of the model's.")
            for number, message in enumerate(transcript):
                if message["role"] != "assistant":
                    replies.append(message)
                    continue
                if number:
                    has_ended = bool(own) and own[-1] in self._end_token_ids
                    last = Completion(own, [], "end_token" if has_ended else "length")
                    before, replies = self.between_turns(task, last, replies), []
                    ids += before
                    sampled += [False] * len(before)
                own = self._turn_of(task, before, message, after_prefill=not number and bool(around_question(task)[1]))
                ids += own
                sampled += [True] * len(own)
        return ids, sampled

    def _turn_of(self, task: Task, before: Sequence[int], message: Message, *, after_prefill: bool) -> list[int]:
        tools, calls = by_name(self.tools_of(task)), calls_of(message)
        if calls and isinstance(self._turns.form, OwnForm):
            content = (message.get("content") or "").strip()
            return self._turns.with_own_calls(before, f" {content}" if after_prefill else content, calls, tools)
        text, ends, chat = turn_text(message, tools), self._end_token_ids, self.prompt.chat
        return encode_answer(self.tokenizer, ends, text, chat=chat, after_prefill=after_prefill, prompt=before)

    as_text = staticmethod(transcript_text)

    def stops_early(self, answer: str) -> bool:
        """Whether sampling would end this answer before its end."""
        return any(text in self.split(answer).text.strip()[:-1] for text in self.limits.stop)


def _is_about_tools(message: Message) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))


@contextmanager
def _naming(task: Task) -> Iterator[None]:
    """Say which task an error in its messages belongs to."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{task.get('source')}, task {task.get('id')}: {error}") from error


def around_question(task: Mapping[str, Any]) -> tuple[list[Message], str]:
    """The turns before a task's question, and the prefill after it."""
    messages = json.loads(task.get("messages") or "[]")
    if messages and messages[-1]["role"] == "assistant":
        return messages[:-2], messages[-1]["content"]
    return messages[:-1], ""


def own_system(task: Task) -> str | None:
    turns, _ = around_question(task)
    return turns[0]["content"] if turns and turns[0]["role"] == "system" else None


def encode_prompt(
    tokenizer: Any,
    question: str,
    examples: Sequence[Solved],
    system: str | None,
    *,
    chat: bool,
    turns: Sequence[Message] = (),
    prefill: str = "",
    options: Mapping[str, Any] | None = None,
) -> list[int]:
    """Solved examples go first: as chat turns, or as plain text for a model without a chat template.

    `turns` is the task's own conversation before its question. A system message there takes the pipeline's place.
    `prefill` is the start of the reply, which the model continues. `options` are for the chat template.
    """
    if turns and turns[0]["role"] == "system":
        system, turns = turns[0]["content"], turns[1:]
    template = template_of(tokenizer)
    if options:
        template.check_options(options)
    if chat and template.source:
        return template.encode(
            system, examples, [*turns, {"role": "user", "content": question}], prefill, options or {}
        )
    return template.encode_plain(system, examples, turns, question, prefill)


def encode_answer(
    tokenizer: Any,
    end_token_ids: Collection[int],
    answer: str,
    *,
    chat: bool,
    after_prefill: bool = False,
    prompt: Sequence[int] = (),
) -> list[int]:
    """The ids that the model would sample to give this answer after a prompt, through the token that ends it."""
    template = template_of(tokenizer)
    chat = chat and bool(template.source)
    # A turn may end in another token than a text does.
    ends = [*(template.turn_end_ids if chat else ()), tokenizer.eos_token_id]
    text = answer.strip() if chat and not after_prefill else f" {answer.strip()}".rstrip()
    return [*template.encode_reply(prompt, text, chat=chat), *[token for token in ends if token in end_token_ids][:1]]
