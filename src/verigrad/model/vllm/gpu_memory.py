"""Size the GPU memory of the run's own vLLM servers, from the model, the batch and what is free."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from verigrad.config.text_settings import TextSettings
from verigrad.model.architecture import cached_values_a_token, has_experts, without_weights
from verigrad.model.budgets import total_memory
from verigrad.model.policy import context_length_of
from verigrad.util.errors import InputError

_GIB = 2**30
# For a server's CUDA context, its graphs and one pass's activations.
_WORKSPACE = 3 * _GIB
# Its sampler holds about four float32 copies of the logits.
_BYTES_A_LOGIT = 16
_MOST_SEQUENCES = 512
# Later prompts may be longer than the first.
_LEAST_PROMPT_TOKENS = 1024
# How much of the memory that the weights leave may go to caches. A trainer needs the rest for its activations.
_SHARE_BESIDE_TRAINER = 0.5
_SHARE_ALONE = 0.9
_CPU_CACHE_BYTES = _GIB
# vLLM keeps some of a cache back.
_WITH_RESERVE = 1.125
_ATTENTION_ALONE = {"full_attention", "sliding_attention", "chunked_attention"}
_ASK_CUDA = "import torch; print([list(torch.cuda.mem_get_info(n)) for n in range(torch.cuda.device_count())])"


class ModelSize(NamedTuple):
    # Bytes.
    weights: int
    cache_a_token: int
    vocabulary: int
    # Whether some layers keep a state for each sequence, which vLLM pads to sizes of its own.
    is_hybrid: bool
    has_experts: bool
    context: int | None

    @classmethod
    def of(cls, config: Any, dtype: str) -> "ModelSize":
        """Measure a model by its transformers configuration. No weights are read."""
        model = without_weights(config)
        text, value_bytes = config.get_text_config(), getattr(torch, dtype).itemsize
        cached = cached_values_a_token(model)
        is_hybrid = not cached or bool(set(getattr(text, "layer_types", None) or ()) - _ATTENTION_ALONE)
        return cls(
            model.num_parameters() * value_bytes,
            cached * value_bytes,
            text.vocab_size,
            is_hybrid,
            has_experts(model),
            context_length_of(config),
        )

    def without_cache(self, sequences: int = _MOST_SEQUENCES, gpus: int = 1) -> int:
        """The bytes that a server takes on each of its GPUs, before it has any cache."""
        return self.weights // gpus + _WORKSPACE + sequences * self.vocabulary * _BYTES_A_LOGIT


class Demand(NamedTuple):
    model: ModelSize
    longest_prompt: int
    # The bytes that the trainer will take for gradients and the optimiser's state, and may not have yet.
    trainer_growth: int


class GpuMemory(NamedTuple):
    free: int
    total: int


def memory_options(
    config: TextSettings, demand: Demand, placement: Sequence[Sequence[str]], trainers: Sequence[str]
) -> list[list[str]]:
    """vLLM's options for each server. `placement` has each server's GPUs, and `trainers` those of the trainer.

    The cache is given in bytes. Given a share, vLLM would measure how the GPU's free memory falls as it starts, and
    count what any other process takes meanwhile as its own.
    """
    model, tenants = demand.model, Counter(gpu for gpus in placement for gpu in gpus)
    memory = measure_gpus(list(tenants))
    sequences, tokens, longest = _batch(config, demand)
    fixed = model.without_cache(sequences, len(placement[0]))

    room = {}
    for gpu, count in tenants.items():
        is_shared = gpu in trainers
        spare = memory[gpu].free - count * fixed - (demand.trainer_growth if is_shared else 0)
        room[gpu] = int(spare * (_SHARE_BESIDE_TRAINER if is_shared else _SHARE_ALONE)) // count
        if room[gpu] <= longest * model.cache_a_token // len(placement[0]):
            raise InputError(
                f"sampler.vllm: GPU {gpu} has {memory[gpu].free / _GIB:.1f} GiB free, which is too little for "
                f"{count} x {fixed / _GIB:.1f} GiB of vLLM's weights and workspace, a cache of {longest:,} tokens"
                f"{' and training' if is_shared else ''}. Give vLLM other or more GPUs in sampler.vllm.gpus, or its "
                f"share in sampler.vllm.gpu_memory, or set sampler.name: local.{_advice_on_episodes(config)}"
            )

    options = []
    for gpus in placement:
        cache = min(room[gpu] for gpu in gpus)
        if not model.is_hybrid:
            cache = min(cache, tokens * model.cache_a_token)
        # With the cache given, vLLM only checks that this share is free.
        share = (fixed + cache) / max(memory[gpu].total for gpu in gpus)
        sizes = ["--kv-cache-memory-bytes", str(cache), "--max-num-seqs", str(sequences)]
        options.append([*sizes, "--gpu-memory-utilization", f"{share:.4f}"])
    return options


def cpu_cache_bytes(config: TextSettings, demand: Demand) -> int:
    """The cache of a server on the CPU. vLLM takes no text longer than its cache, so a whole episode must fit."""
    if not config.has_turns:
        return _CPU_CACHE_BYTES
    _, _, longest = _batch(config, demand)
    needed = int(_WITH_RESERVE * longest * demand.model.cache_a_token)
    is_given = any(word.startswith("--kv-cache-memory") for word in config.sampler.vllm.arguments)
    if not is_given and needed * config.sampler.vllm.servers > _SHARE_BESIDE_TRAINER * total_memory(
        torch.device("cpu")
    ):
        raise InputError(
            f"sampler.vllm: a server needs a cache of {needed / _GIB:.1f} GiB for an episode of {longest:,} tokens, "
            f"and the servers may take only half of this machine's memory.{_advice_on_episodes(config)}"
        )
    return max(_CPU_CACHE_BYTES, needed)


def _advice_on_episodes(config: TextSettings) -> str:
    return (
        " A lower episodes.max_tokens needs less. Without it, an episode may fill the model's context."
        if config.has_turns
        else ""
    )


def _after_prompt(config: TextSettings, prompt: int, context: int | None) -> int:
    """The most tokens that may follow a prompt, in all turns."""
    if not config.has_turns:
        return config.sampler.max_new_tokens
    limits = [config.episodes.max_tokens, context and max(context - prompt, config.sampler.max_new_tokens)]
    # With neither, what the model is told is taken to be as long as what it says.
    return min(filter(None, limits), default=2 * config.most_own_tokens)


def _batch(config: TextSettings, demand: Demand) -> tuple[int, int, int]:
    """The most sequences that a server decodes at once, the tokens that they may come to, and the longest text."""
    vllm, phases = config.sampler.vllm, config.by_phase.values()
    prompt, context = max(demand.longest_prompt, _LEAST_PROMPT_TOKENS), demand.model.context
    # As groups, the answers in a group, and the tokens in an answer.
    batches = [
        (each.groups_a_round, each.samples_a_draw // each.groups_a_round, _after_prompt(each, prompt, context))
        for each in phases
    ]
    batches += [(each.evaluation.size, each.evaluation.k, _after_prompt(each, prompt, context)) for each in phases]
    if config.benchmarks.sets:
        batches.append((vllm.concurrency * vllm.servers, 1, config.benchmarks.max_new_tokens))
    most_sequences = most_tokens = 0
    for groups, answers, length in batches:
        at_once = min(vllm.concurrency, -(-groups // vllm.servers))
        sequences = min(at_once * answers, _MOST_SEQUENCES)
        most_sequences = max(most_sequences, sequences)
        # A group's answers share the cache of their prompt.
        most_tokens = max(most_tokens, at_once * prompt + sequences * length)
    longest = prompt + max(length for _, _, length in batches)
    # vLLM takes no text longer than its cache, and keeps some of that back.
    return most_sequences, max(most_tokens, 8 * longest), longest


def measure_gpus(gpus: Sequence[str]) -> dict[str, GpuMemory]:
    """Ask CUDA in a new process, since this one may not see those GPUs, and would keep a context on each."""
    torch.cuda.empty_cache()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    asked = subprocess.run([sys.executable, "-c", _ASK_CUDA], env=environment, capture_output=True, text=True)
    found = [] if asked.returncode else json.loads(asked.stdout.splitlines()[-1])
    if len(found) != len(gpus):
        cause = asked.stderr.strip().rpartition("\n")[2] if asked.returncode else f"it finds {len(found)} of them"
        raise InputError(
            f"sampler.vllm.gpus: torch cannot measure the memory of GPUs {', '.join(gpus)} ({cause}). Check the "
            "numbers, or give sampler.vllm.gpu_memory."
        )
    return {gpu: GpuMemory(*memory) for gpu, memory in zip(gpus, found, strict=True)}
