"""Turn tasks and answers into token ids, and ids back into text, for sampling, training and evaluation alike."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from random import Random
from typing import Any

from verigrad.config.text_settings import TextSettings
from verigrad.model.chat_template import ChatTemplate, template_of
from verigrad.model.fast.prefix_tree import shared_length
from verigrad.model.sampler import Limits
from verigrad.problems.verifiers.verdict import END_THINK, THINK, Answer
from verigrad.types import Completion, Task
from verigrad.util.errors import InputError
from verigrad.util.hashing import derive_seed

# A model that is asked for think tags may leave its own marks empty first. That is one thought, and not two.
_EMPTY_BEFORE_A_THOUGHT = re.compile(rf"\A\s*{THINK}\s*{END_THINK}\s*(?={THINK})")


class PromptTooLongError(InputError):
    pass


class Renderer:
    """Decides which ids a model gets for a task. It needs the tokenizer, and no weights."""

    def __init__(
        self,
        config: TextSettings,
        examples: Sequence[Task],
        tokenizer: Any,
        context_length: int | None,
        end_token_ids: Collection[int] = (),
    ) -> None:
        self.prompt, self.examples, self.tokenizer = config.prompt, examples, tokenizer
        self._end_token_ids = end_token_ids
        self.limits = Limits(config.sampler.max_new_tokens, config.sampler.min_new_tokens, tuple(config.sampler.stop))
        self.room_for_prompts = None if context_length is None else context_length - self.limits.max_new_tokens
        # By task id, prompts to use in place of those that the tasks give.
        self.fixed_prompts: Mapping[str, tuple[int, ...]] = {}

    @cached_property
    def _template(self) -> ChatTemplate:
        return template_of(self.tokenizer)

    def prompt_ids(self, task: Task) -> tuple[int, ...]:
        if self.fixed_prompts:
            return self.fixed_prompts[task["id"]]
        ids = self.encode(task, self.prompt.asked(task), self.solved_examples(task))
        if self.room_for_prompts is not None and len(ids) > self.room_for_prompts:
            longest = self.limits.max_new_tokens
            raise PromptTooLongError(
                f"{task['source']}, task {task['id']}: a prompt of {len(ids)} tokens and an answer of "
                f"{longest} do not fit the model's {self.room_for_prompts + longest}. "
                "Lower prompt.examples or sampler.max_new_tokens."
            )
        return ids

    def solved_examples(self, task: Task) -> list[tuple[str, str]]:
        """The question and the reply of each. A reply starts with its prefill, as the model's own will."""
        prompt = self.prompt
        own = [row for row in self.examples if row["source"] == task["source"]]
        # Only a retention set has more.
        if len(own) > prompt.examples:
            own = Random(derive_seed("examples", task["question"])).sample(own, prompt.examples)
        return [(prompt.asked(row), f"{around_question(row)[1]} {prompt.answered(row)}".strip()) for row in own]

    def encode(self, task: Task, question: str, solved: Sequence[tuple[str, str]]) -> tuple[int, ...]:
        """A prompt's ids, with `question` as the user's last message in the task's conversation."""
        turns, prefill = around_question(task)
        system, chat, options = self.prompt.system, self.prompt.chat, self.prompt.template_options
        ids = encode_prompt(
            self.tokenizer, question, solved, system, chat=chat, turns=turns, prefill=prefill, options=options
        )
        return tuple(ids)

    def question_start(self, prompt: Sequence[int]) -> int:
        """Where a prompt leaves the system message and the solved examples, which no asker can change."""
        return min(len(prompt) - 1, max(shared_length(prompt, beginning) for beginning in self._beginnings))

    @cached_property
    def _beginnings(self) -> list[tuple[int, ...]]:
        blanks = [{"source": source, "question": ""} for source in {None, *(row["source"] for row in self.examples)}]
        return [self.encode(task, self.prompt.asked(task), self.solved_examples(task)) for task in blanks]

    def reply_to(self, prompt: Sequence[int], completion: Completion) -> str:
        """An answer as text. Its thoughts are between think tags, also where the prompt wrote the first of them."""
        in_thought = self._template.starts_in_thought(prompt)
        text = self.text_of(completion, in_thought=in_thought)
        text = THINK + text if in_thought and not text.lstrip().startswith(THINK) else text
        return _EMPTY_BEFORE_A_THOUGHT.sub("", text) if self._template.marks else text

    def text_of(self, completion: Completion, *, in_thought: bool = False) -> str:
        """The text of the sampled ids alone."""
        ids = completion.ids[:-1] if completion.stop_reason == "end_token" else completion.ids
        return self._template.decode(ids, in_thought=in_thought)[0]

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

    def stops_early(self, answer: str) -> bool:
        """Whether sampling would end this answer before its end."""
        return any(text in self.split(answer).text.strip()[:-1] for text in self.limits.stop)


def around_question(task: Mapping[str, Any]) -> tuple[list[dict[str, str]], str]:
    """The turns before a task's question, and the prefill after it."""
    messages = json.loads(task.get("messages") or "[]")
    if messages and messages[-1]["role"] == "assistant":
        return messages[:-2], messages[-1]["content"]
    return messages[:-1], ""


def encode_prompt(
    tokenizer: Any,
    question: str,
    examples: Sequence[tuple[str, str]],
    system: str | None,
    *,
    chat: bool,
    turns: Sequence[dict[str, str]] = (),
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
