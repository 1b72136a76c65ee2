"""Tasks as the chat messages that a caller would send, and the template that makes the run's prompts of those."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from verigrad.model.carrying_template import Carried, carrying_template
from verigrad.model.chat_template import QUESTION, as_messages, template_of
from verigrad.model.renderer import Renderer, around_question, own_system
from verigrad.text.question_form import QuestionForm, Wording, shared
from verigrad.text.settings import TextPipeline
from verigrad.types import Message, Task
from verigrad.util.errors import InputError

_NO_WORDING = Wording()


def blank_task(
    source: str, question: str, system: str | None = None, prefill: str = "", history: Sequence[Message] = ()
) -> Task:
    """A task that has only what its prompt needs."""
    opening = [{"role": "system", "content": system}] if system else []
    closing = [{"role": "assistant", "content": prefill}] if prefill else []
    messages = [*opening, *history, {"role": "user", "content": question}, *closing]
    return {"id": "asked", "source": source, "question": question, "messages": json.dumps(messages)}


def as_chat(config: TextPipeline, task: Task, wording: Wording, *, whole: bool) -> list[Message]:
    """A task's own conversation through its question, without the `wording` that the template adds.

    A `whole` one also has what only the caller can know: the task's system message, and the columns of the template.
    """
    turns = [turn for turn in around_question(task)[0] if whole or turn["role"] != "system"]
    question = config.prompt.asked(task) if whole and has_columns(config, [task]) else wording.bare(task["question"])
    return [*turns, {"role": "user", "content": question}]


def has_columns(config: TextPipeline, tasks: Iterable[Task]) -> bool:
    """Whether the question template takes anything from the tasks' rows."""
    return any(config.prompt.asked(task) != config.prompt.asked(task | {"row": None}) for task in tasks)


def carried_wording(forms: Mapping[str, QuestionForm]) -> Wording:
    """One template serves all the sources, so it adds only a wording that they share."""
    return shared(form.wording for form in forms.values()) or Wording()


def how_to_ask(config: TextPipeline, forms: Mapping[str, QuestionForm]) -> str | None:
    """What a caller has to know if questions are put together from cells in a way that no template can carry."""
    if config.episodes.environment or any(carried_wording(forms)):
        return None
    patterns = []
    for form in forms.values():
        if form.unexplained or not form.is_one_cell:
            task = form.pattern
            pattern = config.prompt.asked(task) if has_columns(config, [task]) else task["question"]
            patterns.append(f"{form.unexplained!r:.400}" if form.unexplained else repr(pattern))
    if not patterns:
        return None
    listed = " or ".join(dict.fromkeys(patterns))
    return f"Its questions were made from a row's columns. Send each whole, in this form: {listed}"


def template_for(
    config: TextPipeline, renderer: Renderer, tasks: Sequence[Task], wording: Wording = _NO_WORDING
) -> str:
    """The chat template that carries whatever these tasks' prompts have in common."""
    system = shared(map(own_system, tasks))
    blanks = [blank_task(source, QUESTION, system) for source in dict.fromkeys(task["source"] for task in tasks)]
    chats = [renderer.conversation(task, QUESTION, renderer.solved_examples(task)) for task in blanks]
    examples = [
        [
            message
            for asked, reply in chat.solved
            for message in ({"role": "user", "content": asked}, *as_messages(reply))
        ]
        for chat in chats
    ]
    # A source may have examples and no task here.
    firsts = {row["source"]: config.prompt.asked(row) for row in reversed(renderer.examples)}
    carried = Carried(
        system=chats[0].system,
        examples=shared(examples) or [],
        around_question=("", "") if has_columns(config, tasks) else config.prompt.asked(blanks[0]).split(QUESTION),
        wording=wording,
        options=config.prompt.template_options,
        openings=sorted({*firsts.values(), *(each[0]["content"] for each in examples if each)}),
        asks_first=config.has_turns,
    )
    template = template_of(renderer.tokenizer)
    is_chat = config.prompt.chat and template.source
    return carrying_template(template, carried, beginning=None if is_chat else beginning_of(renderer.tokenizer))


def beginning_of(tokenizer: Any) -> str:
    """The tokens that a tokenizer puts before any text."""
    return str(tokenizer.decode(tokenizer("")["input_ids"], skip_special_tokens=False))


def chat_text(tokenizer: Any, source: str, messages: Sequence[Message]) -> str:
    """The prompt that transformers or a server makes of these messages."""
    try:
        return str(
            tokenizer.apply_chat_template(messages, chat_template=source, add_generation_prompt=True, tokenize=False)
        )
    except Exception as error:
        # A template is a program, and may raise anything.
        raise InputError(f"the model's chat template refuses a task's messages: {error}") from error


def chat_ids(tokenizer: Any, source: str, messages: Sequence[Message]) -> tuple[int, ...]:
    return tuple(tokenizer(chat_text(tokenizer, source, messages), add_special_tokens=False)["input_ids"])
