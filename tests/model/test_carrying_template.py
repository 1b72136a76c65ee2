"""An exported chat template gives a plain message the run's own prompt, under the real templates that TRL ships."""

import json
from datetime import datetime

import pytest
from shipping import AWKWARD
from templates import TASK, TEMPLATES, tokenizer_for
from transformers.utils import chat_template_utils

from verigrad.model.chat_template import template_of
from verigrad.model.renderer import Renderer
from verigrad.text.plain_chat import chat_ids, chat_text, template_for
from verigrad.text.settings import TextPipeline

EXAMPLES = [
    {"id": "a", "source": "sums", "question": f"What is 1 + 1? {AWKWARD}", "answer": f"2 {AWKWARD}"},
    {"id": "b", "source": "sums", "question": "What is 2 + 2?", "answer": "4"},
]
PROMPT = {"system": f"Be brief. {AWKWARD}", "question": f"Solve {AWKWARD}: {{question}} Again: {{question}}!"}
# The others take a message only as a list of images and texts. A training variant writes the same text.
NAMES = [name for name in TEMPLATES if not name.startswith(("idefics", "llava", "smolvlm")) and "_training" not in name]
QUICK = ("smollm2", "qwen3", "llama3_2", "gemma3", "gptoss", "mistral_v3", "phi4", "deepseek_r1_distill", "glm4moe")


def said(role, content):
    return {"role": role, "content": content}


class Exported:
    def __init__(self, name="smollm2", examples=EXAMPLES, tasks=(TASK,), episodes=None, tools=(), **prompt):
        self.tokenizer = tokenizer_for(name)
        self.config = TextPipeline(model={"name": "unused"}, prompt=prompt, episodes=episodes or {})
        self.renderer = Renderer(self.config, examples, self.tokenizer, None, tools=tools)
        self.template = template_for(self.config, self.renderer, tasks)

    def ids(self, *messages):
        return chat_ids(self.tokenizer, self.template, list(messages))

    def scored(self, *messages, **task):
        own = {"question": messages[-1]["content"], "messages": json.dumps(messages)}
        return self.renderer.prompt_ids(TASK | own | task)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_a_plain_message_gives_the_scored_prompt_on_any_day(name, monkeypatch):
    clock = type("Clock", (), {"now": staticmethod(lambda: datetime(2031, 1, 2))})
    monkeypatch.setattr(chat_template_utils, "datetime", clock)
    system = PROMPT["system"] if template_of(tokenizer_for(name)).takes_system else None
    exported, question = Exported(name, **PROMPT | {"system": system}), said("user", AWKWARD)
    assert exported.ids(question) == exported.scored(question)


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("examples", [EXAMPLES, []], ids=["examples", "none"])
@pytest.mark.parametrize("prompt", [PROMPT, {}], ids=["worded", "bare"])
def test_a_caller_may_send_the_question_alone_or_the_whole_prompt(chat, examples, prompt):
    exported, question = Exported(examples=examples, chat=chat, **prompt), said("user", TASK["question"])
    asked = exported.config.prompt.asked
    whole = [said("system", prompt["system"])] if prompt else []
    for row in examples:
        whole += [said("user", asked(row)), said("assistant", row["answer"])]
    assert exported.ids(question) == exported.ids(*whole, said("user", asked(TASK))) == exported.scored(question)


def test_a_longer_chat_and_a_callers_system_message_are_prompted_as_a_tasks_own_are():
    exported = Exported(**PROMPT)
    chat = [said("system", "Mine."), said("user", "Hello."), said("assistant", "Hello!"), said("user", "5 + 7?")]
    assert exported.ids(*chat) == exported.scored(*chat)
    assert exported.ids(*chat[1:]) == exported.scored(*chat[1:])
    assert "Be brief" not in exported.tokenizer.decode(exported.ids(*chat))


def test_an_examples_own_question_still_gets_the_examples():
    exported, question = Exported(), said("user", EXAMPLES[0]["question"])
    assert exported.ids(question) == exported.scored(question)


def test_a_message_of_one_text_part_is_a_question_too():
    exported = Exported(**PROMPT)
    assert exported.ids(said("user", [{"type": "text", "text": "Why?"}])) == exported.scored(said("user", "Why?"))


def test_the_runs_template_options_hold_against_a_servers():
    exported, question = Exported("qwen3", template_options={"enable_thinking": False}), said("user", "Why?")
    options = {"chat_template": exported.template, "add_generation_prompt": True, "enable_thinking": True}
    assert tuple(exported.tokenizer.apply_chat_template([question], **options)["input_ids"]) == exported.scored(
        question
    )


def test_a_system_message_that_all_tasks_have_is_carried():
    chat = [said("system", "Of every row."), said("user", "Why?")]
    exported = Exported(tasks=[TASK | {"messages": json.dumps(chat)}] * 2, system="Of the pipeline.")
    assert exported.ids(chat[1]) == exported.scored(*chat)


def test_with_several_sources_no_examples_are_added_and_a_callers_are_kept():
    examples = [EXAMPLES[0], EXAMPLES[1] | {"source": "other"}]
    exported = Exported(examples=examples, tasks=[TASK, TASK | {"source": "other"}], question="Q: {question}")
    assert "What is" not in exported.tokenizer.decode(exported.ids(said("user", "Why?")))
    whole = [said("user", "Q: What is 2 + 2?"), said("assistant", "4"), said("user", "Q: Why?")]
    assert exported.ids(*whole) == exported.scored(said("user", "Why?"), source="other")


def test_an_episodes_first_message_is_its_question_and_tools_in_plain_words_are_carried():
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]
    exported = Exported(episodes={"tools": ["tools.py:add"]}, tools=tools, question="Q: {question}")
    first = said("user", "Why?")
    assert exported.ids(first) == exported.scored(first)
    later = chat_text(exported.tokenizer, exported.template, [first, said("assistant", "Hm."), said("user", "Go on.")])
    assert ("Q: Why?" in later, "Q: Go on." in later) == (True, False)


@pytest.mark.parametrize("name", ["llama3_2", "qwen3"])
def test_a_run_on_an_export_is_not_given_the_exports_prompt_as_well(name):
    exported = Exported(name, **PROMPT)
    exported.tokenizer.chat_template = exported.template
    assert template_of(exported.tokenizer).source == TEMPLATES[name]
