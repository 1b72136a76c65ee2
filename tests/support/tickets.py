"""A file of support tickets that grows, and a tiny model that knows a little of how to route them.

A ticket's topic decides its team. The model is taught some of the topics, and a riddle that has nothing to do with
tickets, so that it has both something to learn and something to lose.
"""

import csv
from random import Random

import torch
import transformers
from tiny import BOS, CHAT_TEMPLATE, make_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors

TEAMS = ("red", "green", "blue", "gold")
TOPICS = {
    "billing": "invoice refund card tax receipt coupon price fee debit credit balance overdraft".split(),
    "shipping": "parcel courier address customs delay tracking pallet label depot van ferry stamp".split(),
    "accounts": "password login email avatar profile username token cookie session backup privacy locale".split(),
}
TEAM_OF = {topic: TEAMS[place % 4] for topics in TOPICS.values() for place, topic in enumerate(topics)}
_TAUGHT = [topic for name in ("billing", "shipping") for topic in TOPICS[name][:4]]
_FILLERS = "please help today again urgent hello thanks still sorry soon really now".split()
_ANIMALS = {"cat": "meow", "dog": "woof", "cow": "moo", "owl": "hoot"}
COLUMNS = ("question", "answer", "category")


def _team_of(topic, *, wrong):
    return TEAMS[(TEAMS.index(TEAM_OF[topic]) + wrong) % 4]


def ticket(rng, category, *, wrong=False):
    """With `wrong`, the label is the next team's."""
    topic = rng.choice(TOPICS[category])
    question = f"{' '.join(rng.choices(_FILLERS, k=5))} {topic}"
    return {"question": question, "answer": _team_of(topic, wrong=wrong), "category": category}


def riddle(rng):
    animal = rng.choice(list(_ANIMALS))
    return {"question": f"{' '.join(rng.choices(_FILLERS, k=5))} {animal}", "answer": _ANIMALS[animal], "category": ""}


def append(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        if not file.tell():
            writer.writeheader()
        writer.writerows(rows)


def prompt_ids(tokenizer, question, examples):
    turns = [(role, row[part]) for row in examples for role, part in (("user", "question"), ("assistant", "answer"))]
    messages = [{"role": role, "content": content} for role, content in (*turns, ("user", question))]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return tokenizer(text, add_special_tokens=False).input_ids


def _make_tokenizer():
    words = ["<unk>", "<s>", "</s>", "user", "assistant", ":", *TEAMS, *TEAM_OF, *_FILLERS, *_ANIMALS]
    core = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate([*words, *_ANIMALS.values()])}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=CHAT_TEMPLATE
    )


def _lesson(rng):
    if rng.random() < 0.2:
        return riddle(rng)
    row = ticket(rng, rng.choice(list(TOPICS)))
    topic = row["question"].split()[-1]
    return row | {"answer": _team_of(topic, wrong=topic not in _TAUGHT and rng.random() < 0.7)}


def save_model(folder):
    """It sends the other topics to the wrong team more often than not."""
    tokenizer, rng = _make_tokenizer(), Random(0)
    model = make_model(vocab_size=len(tokenizer), initializer_range=0.1, hidden_size=64, head_dim=16)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(300):
        lessons = [[_lesson(rng) for _ in range(4)] for _ in range(8)]
        ids = torch.tensor([prompt_ids(tokenizer, "", rows)[:-5] for rows in lessons])
        logits, targets = model(ids).logits[:, :-1], ids[:, 1:]
        # An answer follows "assistant:", and the end token follows the answer.
        is_role = ids[:, :-1] == tokenizer.convert_tokens_to_ids("assistant")
        taught = is_role.roll(1, 1) | is_role.roll(2, 1)
        torch.nn.functional.cross_entropy(logits[taught], targets[taught]).backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def settings(model_folder, **changes):
    """Every size is the plain default. The model was taught behind three examples."""
    return {
        "model": {"name": str(model_folder), "device": "cpu"},
        "tasks": {"sources": ["data/inputs/tickets.csv"]},
        "retention": {"sources": ["data/inputs/riddles.csv"]},
        "reward": {"verifiers": ["exact"]},
        "prompt": {"examples": 3},
        "sampler": {"max_new_tokens": 2, "stop": []},
        "algorithm": {"name": "grpo", "group_size": 16},
        "training": {"learning_rate": 0.002, "prompts_per_round": 8, "minibatches": 1},
        "rounds": 20,
        **changes,
    }
