"""Turn questions and answers into token ids, once, for the sampler, the trainer and evaluation alike."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from verigrad.model.policy import Policy
from verigrad.util.errors import InputError

_MARK = "verigrad"


def encode_prompt(
    tokenizer: Any,
    question: str,
    examples: Sequence[tuple[str, str]],
    system: str | None,
    *,
    chat: bool,
    turns: Sequence[dict[str, str]] = (),
    prefill: str = "",
) -> list[int]:
    """Solved examples go first: as chat turns, or as plain text for a model without a chat template.

    `turns` is the task's own conversation before its question. A system message there takes the pipeline's place.
    `prefill` is the start of the reply, which the model continues.
    """
    if turns and turns[0]["role"] == "system":
        system, turns = turns[0]["content"], turns[1:]
    if chat and tokenizer.chat_template:
        messages = [{"role": "system", "content": system}] if system else []
        for asked, answered in examples:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        messages += [*turns, {"role": "user", "content": question}]
        messages += [{"role": "assistant", "content": prefill}] if prefill else []
        ending = {"continue_final_message": True} if prefill else {"add_generation_prompt": True}
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, **ending)
        except (TemplateError, ValueError) as error:
            raise InputError(f"prompt: the model's chat template refuses these messages: {error}") from error
        # The template has written whatever special tokens it wants, BOS included.
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])
    blocks = [f"Question: {asked}\nAnswer: {answered}" for asked, answered in examples]
    blocks += [f"{'Answer' if turn['role'] == 'assistant' else 'Question'}: {turn['content']}" for turn in turns]
    if prefill:
        blocks.append(f"Question: {question}\nAnswer: {prefill}")
    else:
        blocks.append(f"Question: {question}\nAnswer:" if blocks else question)
    return list(tokenizer("\n\n".join([system, *blocks] if system else blocks))["input_ids"])


def encode_answer(policy: Policy, answer: str, *, chat: bool, after_prefill: bool = False) -> list[int]:
    """The ids that the model would sample to give this answer after a prompt, through the token that ends it."""
    tokenizer, ending = policy.tokenizer, []
    if chat := chat and bool(tokenizer.chat_template):
        # A turn may end in another token than a text does.
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        closing = tokenizer.apply_chat_template(turns, tokenize=False).rpartition(_MARK)[2]
        ending = tokenizer(closing, add_special_tokens=False)["input_ids"]
    ends = [token for token in [*ending, tokenizer.eos_token_id] if token in policy.end_token_ids]
    text = answer.strip() if chat and not after_prefill else f" {answer.strip()}".rstrip()
    # An answer is text, even where it spells a special token.
    return [*tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"], *ends[:1]]
