"""Time a round of the `agent` pipeline beside the same round in a plain transformers loop. The last line is JSON.

TRL refuses the model, whose chat template has no tools. The loop has the same tasks, prompts, adapter and limits. It
calls the tools in its own process, and it too skips the episodes that have no advantage.
"""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import get_peft_model

from verigrad.config.pipelines_file import PipelinesFile
from verigrad.experiments.plans import require_text, settings_class
from verigrad.model.renderer import Renderer
from verigrad.text.runtime import TextRuntime
from verigrad.text.splits import draw_split
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Completion, Row
from verigrad.util.user_code import load_class


@dataclass
class Rollout:
    task: Row
    ids: list[int]
    mask: list[bool]
    environment: Any
    turn: list[int] = field(default_factory=list)
    reward: float = -1.0
    advantage: float = 0.0


def own_round(runtime: TextRuntime, number: int) -> dict[str, float]:
    started, stages = time.perf_counter(), TEXT_STAGES
    tasks = stages.generate_tasks(runtime, number, 0)
    rollouts = stages.roll_out(runtime, tasks)
    batch = stages.filter_groups(runtime, tasks, rollouts, stages.verify(runtime, tasks, rollouts))
    played = time.perf_counter()
    stages.train(runtime, number, batch)
    return {
        "playing": played - started,
        "training": time.perf_counter() - played,
        "turns": sum(rollouts["turns"].to_pylist()),
        "trained": sum(map(bool, batch["advantage"].to_pylist())),
    }


def padded(rows: Sequence[list[Any]], filler: Any) -> torch.Tensor:
    longest = max(map(len, rows))
    return torch.tensor([[filler] * (longest - len(row)) + row for row in rows])


@torch.no_grad()
def sample_turns(model: Any, renderer: Renderer, rollouts: Sequence[Rollout]) -> None:
    tokenizer, limits = renderer.tokenizer, renderer.limits
    ends = [tokenizer.eos_token_id, *(tokenizer.encode(text)[0] for text in limits.stop)]
    ids, mask = padded([each.ids for each in rollouts], ends[0]), padded([[1] * len(each.ids) for each in rollouts], 0)
    options = {"do_sample": True, "top_k": 0, "eos_token_id": ends, "pad_token_id": ends[0]}
    found = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=limits.max_new_tokens, **options)
    for rollout, turn in zip(rollouts, found[:, ids.shape[1] :].tolist(), strict=True):
        rollout.turn = turn[: next((place + 1 for place, token in enumerate(turn) if token in ends), None)]


def answer(renderer: Renderer, rollout: Rollout) -> bool:
    """Add the turn and the results of its calls, and say whether the episode goes on."""
    has_ended = rollout.turn[-1] == renderer.tokenizer.eos_token_id
    completion = Completion(rollout.turn, [], "end_token" if has_ended else "stop_text")
    turn, replies = renderer.read_turn(rollout.task, rollout.ids, completion), []
    for call in turn.calls:
        try:
            result = getattr(rollout.environment, call.name)(**call.arguments)
        except (AttributeError, TypeError, ValueError) as error:
            result = {"error": str(error)}
        replies.append({"role": "tool", "name": call.name, "content": str(result)})
    told = renderer.between_turns(rollout.task, completion, replies) if replies else []
    rollout.ids += [*rollout.turn, *told]
    rollout.mask += [True] * len(rollout.turn) + [False] * len(told)
    if not replies and turn.content.strip(" .\n").lower() == rollout.task["answer"].lower():
        rollout.reward = 1.0
    return bool(replies)


def add_gradient(model: Any, rollouts: Sequence[Rollout], of_step: int) -> None:
    ids, own = padded([each.ids for each in rollouts], 0), padded([each.mask for each in rollouts], False)
    mask, kept = padded([[1] * len(each.ids) for each in rollouts], 0), ids.shape[1] - int(own.any(0).int().argmax())
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    logits = model(input_ids=ids, attention_mask=mask, position_ids=positions, logits_to_keep=kept + 1).logits[:, :-1]
    logprobs, own = logits.log_softmax(-1).gather(-1, ids[:, -kept:, None])[..., 0], own[:, -kept:]
    advantages = torch.tensor([each.advantage for each in rollouts])
    (-(advantages * (logprobs * own).sum(-1) / own.sum(-1)).sum() / of_step).backward()


def plain_round(runtime: TextRuntime, number: int, batch_size: int, micro_batch: int) -> dict[str, float]:
    config, renderer, size = runtime.config, runtime.renderer, runtime.config.algorithm.group_size
    base = transformers.AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
    model = get_peft_model(base, runtime.learner.policy.model.peft_config["default"])
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], config.training.learning_rate
    )
    environment = load_class(config.episodes.environment or "")
    tasks = TEXT_STAGES.generate_tasks(runtime, number, 0).to_pylist()

    started, rollouts, turns = time.perf_counter(), [], 0
    for task in tasks:
        prompt = renderer.prompt_ids(task)
        for _ in range(size):
            rollouts.append(Rollout(task, list(prompt), [False] * len(prompt), environment()))
            rollouts[-1].environment.reset(**json.loads(task["row"]))
    alive = rollouts
    for _ in range(config.episodes.max_turns):
        for first in range(0, len(alive), batch_size):
            sample_turns(model, renderer, alive[first : first + batch_size])
        turns += len(alive)
        alive = [each for each in alive if answer(renderer, each)]
    played = time.perf_counter()

    rewards = torch.tensor([each.reward for each in rollouts]).view(-1, size)
    advantages = (rewards - rewards.mean(-1, keepdim=True)) / (rewards.std(-1, keepdim=True) + 1e-6)
    for rollout, advantage in zip(rollouts, advantages.flatten().tolist(), strict=True):
        rollout.advantage = advantage
    a_step = len(rollouts) // config.training.minibatches
    for start in range(0, len(rollouts), a_step):
        useful = [each for each in rollouts[start : start + a_step] if each.advantage]
        for first in range(0, len(useful), micro_batch):
            add_gradient(model, useful[first : first + micro_batch], a_step)
        optimizer.step()
        optimizer.zero_grad()
    trained = sum(bool(each.advantage) for each in rollouts)
    return {"playing": played - started, "training": time.perf_counter() - played, "turns": turns, "trained": trained}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32, help="the plain loop's, for sampling")
    parser.add_argument("--micro-batch", type=int, default=4, help="the plain loop's, for training")
    args = parser.parse_args()
    torch.manual_seed(0)
    as_the_peer = ["algorithm.name=grpo", "training.whitening=false"]
    config = require_text(PipelinesFile(Path("pipelines.yaml"), settings_class).resolve("agent", as_the_peer), "agent")
    runtime = TextRuntime(config, TEXT_STAGES, draw_split(config, "examples").to_pylist())
    # Loading is no part of a round. Both sides then take the first round, from the untrained model.
    _ = runtime.judge, runtime.sampler, runtime.renderer, runtime.learner.optimizer
    sides = {"verigrad": own_round(runtime, 1), "plain": plain_round(runtime, 1, args.batch, args.micro_batch)}
    runtime.close()
    own, plain = (side["playing"] + side["training"] for side in sides.values())
    rounded = {name: {key: round(value, 1) for key, value in side.items()} for name, side in sides.items()}
    print(json.dumps({**rounded, "speed_ratio": round(plain / own, 1)}))


if __name__ == "__main__":
    main()
