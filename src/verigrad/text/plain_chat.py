"""Tasks as the chat messages that a caller would send, and the template that makes the run's prompts of those."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from verigrad.model.carrying_template import Carried, carrying_template
from verigrad.model.chat_template import QUESTION, as_messages, template_of
from verigrad.model.renderer import Renderer, around_question, own_system
from verigrad.text.settings import TextPipeline
from verigrad.types import Message, Task
from verigrad.util.errors import InputError

_Value = TypeVar("_Value")


def shared(values: Iterable[_Value]) -> _Value | None:
    """The value, if all are the same."""
    listed = list(values)
    return listed[0] if listed and all(each == listed[0] for each in listed) else None


def blank_task(source: str, question: str, system: str | None = None, prefill: str | None = None) -> Task:
    """A task that has only what its prompt needs."""
    parts = {"system": system, "user": question, "assistant": prefill}
    messages = [{"role": role, "content": text} for role, text in parts.items() if text or role == "user"]
    return {"id": "asked", "source": source, "question": question, "messages": json.dumps(messages)}


def as_chat(config: TextPipeline, task: Task, *, whole: bool) -> list[Message]:
    """A task's own conversation through its question.

    A `whole` one also has what only the caller can know: the task's system message, and the columns of the template.
    """
    turns = [turn for turn in around_question(task)[0] if whole or turn["role"] != "system"]
    question = config.prompt.asked(task) if whole and has_columns(config, [task]) else task["question"]
    return [*turns, {"role": "user", "content": question}]


def has_columns(config: TextPipeline, tasks: Iterable[Task]) -> bool:
    """Whether the question template takes anything from the tasks' rows."""
    return any(config.prompt.asked(task) != config.prompt.asked(task | {"row": None}) for task in tasks)


def how_to_ask(config: TextPipeline, tasks: Sequence[Task]) -> str | None:
    """What a caller has to know if the tasks' questions were put together from several cells of their rows."""
    for task in () if config.has_turns else tasks:
        question, cells = config.prompt.own_question(task), _texts_in(json.loads(task.get("row") or "null"))
        if len(question.split()) > max((len(cell.split()) for cell in cells), default=len(question)):
            return f"Its questions were made from several columns. Give each whole, in this form: {question!r:.400}"
    return None


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for part in (value.values() if isinstance(value, dict) else value) for text in _texts_in(part)]
    return [] if value is None else [str(value)]


def template_for(config: TextPipeline, renderer: Renderer, tasks: Sequence[Task]) -> str:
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
