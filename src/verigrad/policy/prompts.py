"""Turn a question into token ids, once, for the sampler, the trainer and evaluation alike."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from verigrad.errors import InputError


def encode_prompt(
    tokenizer: Any,
    question: str,
    examples: Sequence[tuple[str, str]],
    system: str | None,
    *,
    chat: bool,
    turns: Sequence[dict[str, str]] = (),
) -> list[int]:
    """Solved examples go first: as chat turns, or as plain text for a model without a chat template.

    `turns` is the task's own conversation before its question. A system message there takes the pipeline's place.
    """
    if turns and turns[0]["role"] == "system":
        system, turns = turns[0]["content"], turns[1:]
    if chat and tokenizer.chat_template:
        messages = [{"role": "system", "content": system}] if system else []
        for asked, answered in examples:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        messages += [*turns, {"role": "user", "content": question}]
        try:
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            raise InputError(f"prompt: the model's chat template refuses these messages: {error}") from error
        # The template has written whatever special tokens it wants, BOS included.
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])
    blocks = [f"Question: {asked}\nAnswer: {answered}" for asked, answered in examples]
    blocks += [f"{'Answer' if turn['role'] == 'assistant' else 'Question'}: {turn['content']}" for turn in turns]
    blocks.append(f"Question: {question}\nAnswer:" if blocks else question)
    return list(tokenizer("\n\n".join([system, *blocks] if system else blocks))["input_ids"])
