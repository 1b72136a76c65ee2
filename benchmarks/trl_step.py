"""Time a step of TRL's GRPOTrainer, SDPOTrainer or DPOTrainer. The last line is JSON.

The settings favour TRL: no activation checkpointing, no padded prompts, no KL penalty, no logging, no saving.
"""

import itertools
import json
import sys
import tempfile
import time
from functools import partial
from typing import Any

import torch
import transformers
import trl
import workloads
from datasets import Dataset
from peft import LoraConfig

from verigrad.model.quantization import import_bitsandbytes

_PAGE = 16
QUICK_SETTINGS: dict[str, Any] = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "logging_strategy": "no",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())

    on_step_end = on_train_begin


def sampler_settings(sampler: str, workload: workloads.Workload, end_token: int) -> dict[str, Any]:
    """With every sampler, each answer runs to the workload's length."""
    if sampler != "continuous":
        cache = "static" if sampler == "static" else None
        return {"generation_kwargs": {"suppress_tokens": [end_token]}, "cache_implementation": cache}
    # Small pages let a group share its prompt, and the cache has room for just the step's tokens.
    pages = workload.prompts * workload.group_size * ((workload.prompt_tokens + workload.new_tokens) // _PAGE + 2)
    return {
        "generation_kwargs": {"eos_token_id": -1},
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {
            "page_size": _PAGE,
            "num_blocks": pages,
            "max_batch_tokens": max(256, workload.prompt_tokens),
        },
    }


def sampling_trainer(
    algorithm: str,
    sampler: str,
    workload: workloads.Workload,
    tokens: list[int],
    common: dict[str, Any],
    given: dict[str, Any],
) -> Any:
    def reward(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        tokens.append(sum(map(len, completion_ids)))
        return [workloads.reward_of(position) for position in range(len(completion_ids))]

    tokenizer = given["processing_class"]
    settings: dict[str, Any] = common | {
        "num_generations": workload.group_size,
        "max_completion_length": workload.new_tokens,
        "beta": 0.0,
        **sampler_settings(sampler, workload, tokenizer.eos_token_id),
    }
    prompts = workloads.endless_prompts(tokenizer, workload.prompt_tokens)
    dataset = Dataset.from_dict({"prompt": list(itertools.islice(prompts, workload.prompts * common["max_steps"]))})
    given |= {"reward_funcs": reward, "train_dataset": dataset}
    if algorithm == "grpo":
        return trl.GRPOTrainer(args=trl.GRPOConfig(**settings, pad_to_multiple_of=None), **given)
    from trl.experimental.sdpo import SDPOConfig, SDPOTrainer

    config = SDPOConfig(
        **settings,
        distillation_mode="topk_logits",
        distillation_topk=workloads.TOP_K,
        distillation_alpha=workloads.ALPHA,
        distillation_add_tail=True,
        success_reward_threshold=workloads.SUCCESS,
        reprompt_template=workloads.REPROMPT.replace("{question}", "{prompt}"),
        solution_template=workloads.SOLUTION.replace("{text}", "{successful_previous_attempt}"),
    )
    return SDPOTrainer(args=config, **given)


def dpo_trainer(workload: workloads.Workload, tokens: list[int], common: dict[str, Any], given: dict[str, Any]) -> Any:
    steps = common["max_steps"]
    # Its batch is of pairs.
    settings = common | {"per_device_train_batch_size": common["per_device_train_batch_size"] // 2}
    dataset = Dataset.from_list(workloads.make_pairs(given["processing_class"], workload, steps))
    config = trl.DPOConfig(**settings, beta=workloads.DPO_BETA, pad_to_multiple_of=None)
    trainer: Any = trl.DPOTrainer(args=config, train_dataset=dataset, **given)
    tokens += [workload.pairs * len(row["chosen_ids"] + row["rejected_ids"]) for row in trainer.train_dataset]
    return trainer


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--micro-batch", type=int, default=4, help="in answers. It must divide a step's")
    parser.add_argument("--sampler", choices=workloads.TRL_SAMPLERS["grpo"], default="generate")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    # TRL would import it anyway, and less carefully.
    import_bitsandbytes()
    workload, clock, tokens = workloads.WORKLOADS[args.workload], Clock(), list[int]()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    lora = LoraConfig(
        r=workloads.LORA_RANK,
        lora_alpha=workloads.LORA_ALPHA,
        target_modules=workloads.LORA_TARGETS,
        task_type="CAUSAL_LM",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    given = {"model": model, "processing_class": tokenizer, "peft_config": lora, "callbacks": [clock]}
    with tempfile.TemporaryDirectory() as directory:
        common = QUICK_SETTINGS | {
            "output_dir": directory,
            "max_steps": args.steps,
            "per_device_train_batch_size": args.micro_batch,
            "gradient_accumulation_steps": workload.prompts * workload.group_size // args.micro_batch,
            "learning_rate": workloads.LEARNING_RATE,
        }
        make = dpo_trainer if args.algorithm == "dpo" else partial(sampling_trainer, args.algorithm, args.sampler)
        make(workload, tokens, common, given).train()

    if not any(parameter.any() for name, parameter in model.named_parameters() if "lora_B" in name):
        sys.exit("nothing was trained")
    seconds = [end - start for start, end in itertools.pairwise(clock.times)]
    print(json.dumps(workloads.result_of(args.workload, seconds, tokens) | {"trl": trl.__version__}))


if __name__ == "__main__":
    main()
