"""The real chat templates that TRL ships, each with a small tokenizer that has its control tokens."""

import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from verigrad.model.policy import Policy
from verigrad.model.renderer import Renderer
from verigrad.text.settings import TextPipeline
from verigrad.types import Completion

# Found without importing TRL, which takes seconds.
_FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(_FOLDER.glob("*.jinja"))}
_CONTROL = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|</?(?:assistant|s)>|\[/?(?:INST|THINK)\]")
THINK_TAGS = ["<think>", "</think>"]
TASK = {"id": "1", "source": "sums", "question": "What is 5 + 7?", "answer": "12"}


def tokenizer_for(name, *, special_tags=False):
    """A token for each byte. As a base model's, its end token is not the one that ends a turn."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    source = TEMPLATES[name]
    # Phi's templates put these together from the role.
    core.add_special_tokens(sorted({"<s>", "</s>", "<|user|>", "<|assistant|>", *_CONTROL.findall(source)}))
    if "think>" in source:
        core.add_tokens([AddedToken(tag, special=special_tags, normalized=False) for tag in THINK_TAGS])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source
    )


def policy_of(tokenizer):
    """All that says where an answer ends."""
    policy = SimpleNamespace(tokenizer=tokenizer, model=SimpleNamespace(generation_config=None))
    policy.end_token_ids = Policy.end_token_ids.fget(policy)
    return policy


def renderer_for(tokenizer, examples=(), *, tools=(), stop=(), **prompt):
    config = TextPipeline(model={"name": "unused"}, prompt=prompt, sampler={"max_new_tokens": 500, "stop": list(stop)})
    return Renderer(config, examples, tokenizer, None, policy_of(tokenizer).end_token_ids, tools)


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def sampled(renderer, text, task=TASK):
    """What verifiers get if the model writes this text after the task's prompt."""
    completion = Completion(ids_of(renderer.tokenizer, text), [], "length")
    return renderer.split(renderer.reply_to(renderer.prompt_ids(task), completion))
