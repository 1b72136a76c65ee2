"""Servers give a reply's thoughts in several ways, and none may pass for its answer."""

import pytest
from templates import TASK, renderer_for, tokenizer_for

from verigrad.model.chat_server import Reply
from verigrad.text.served import as_completion


@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        ("qwen3", Reply("12", "Is it 11?", False, None), ("Is it 11?", "12")),
        ("qwen3", Reply("", "Is it 12", True, None), ("Is it 12", "")),
        ("qwen3", Reply("<think>Is it 11?</think>\n12", "", False, None), ("Is it 11?", "12")),
        ("qwen3", Reply("It is 1", "", True, None), ("", "It is 1")),
        # This template's prompt opens the thought.
        ("qwen3_5_think", Reply("Is it 11?</think>12", "", False, None), ("Is it 11?", "12")),
        ("qwen3_5_think", Reply("Is it 12", "", True, None), ("Is it 12", "")),
        ("qwen3_5_think", Reply("12", "", False, None), ("", "12")),
    ],
)
def test_a_reply_is_split_as_a_sampled_one_is(template, reply, expected):
    renderer = renderer_for(tokenizer_for(template))
    answer = renderer.split(as_completion(renderer, renderer.prompt_ids(TASK), reply))
    assert (answer.thoughts, answer.text) == expected
