"""How many tokens are sampled and trained at once where the pipeline does not say, from the model and the device.

They go by the device's whole memory and not by what is free, so a resumed run cuts its work as the first part did.
"""

import os

import torch

from verigrad.config.text_settings import TextSettings
from verigrad.model.architecture import cached_values_a_token
from verigrad.model.policy import Policy

# On a CPU, larger batches are hardly faster. It still decodes this many of the longest answers at once.
_CPU_BATCH, _CPU_ROWS, _CPU_MICRO_BATCH = 8192, 16, 1024
# Episodes keep their tokens from turn to turn, and few of a round would fit in the usual batch.
_CPU_EPISODES_BATCH = 2**15
_LEAST, _LARGEST_BATCH, _LARGEST_MICRO_BATCH = 512, 2**19, 2**14
# Of the memory that the weights leave. The rest is for logits, the allocator's gaps, and a vLLM server if there is one.
_SHARE = 0.3

# The copies of a trained weight, each in float32. None of these counts the best round's, or a later phase's reference.
BYTES_A_COPY = torch.float32.itemsize
# Its gradient and Adam's two moments, which the first step allocates.
OPTIMIZER_COPIES = 3
# Those, the weight itself, and its initial value, which is the reference policy.
TRAINING_COPIES = OPTIMIZER_COPIES + 2
_TRAINING_COPIES_WITH_AVERAGE = TRAINING_COPIES + 1


def batch_tokens(policy: Policy, config: TextSettings) -> int:
    if config.sampler.batch_tokens:
        return config.sampler.batch_tokens
    if policy.model.device.type != "cpu":
        enough = _LARGEST_BATCH
    elif config.has_turns:
        enough = max(_CPU_EPISODES_BATCH, _CPU_ROWS * (config.episodes.max_tokens or config.most_own_tokens))
    else:
        enough = max(_CPU_BATCH, _CPU_ROWS * config.sampler.max_new_tokens)
    return min(enough, _fitting(policy, cache_bytes_a_token(policy)))


def micro_batch_tokens(policy: Policy, config: TextSettings) -> int:
    if config.training.micro_batch_tokens:
        return config.training.micro_batch_tokens
    if policy.model.device.type == "cpu":
        return _CPU_MICRO_BATCH
    shape = policy.model.config.get_text_config()
    width, depth = shape.hidden_size, shape.num_hidden_layers
    inner = getattr(shape, "intermediate_size", None)
    # What a layer keeps for the backward pass, some of it in float32.
    a_layer = 20 * width + 4 * (inner if isinstance(inner, int) else 4 * width)
    values = depth * width + 2 * a_layer if config.model.activation_checkpointing else depth * a_layer
    return min(_LARGEST_MICRO_BATCH, _fitting(policy, values * policy.dtype.itemsize))


def cache_bytes_a_token(policy: Policy) -> int:
    return cached_values_a_token(policy.model) * policy.dtype.itemsize


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _fitting(policy: Policy, bytes_a_token: int) -> int:
    """A power of two."""
    # Of a sharded weight, only this rank's slice is here.
    held = ((getattr(each, "_local_tensor", each), each.requires_grad) for each in policy.model.parameters())
    weights = sum(values.nbytes * (_TRAINING_COPIES_WITH_AVERAGE if is_trained else 1) for values, is_trained in held)
    tokens = int(_SHARE * (total_memory(policy.model.device) - weights) / max(1, bytes_a_token))
    return 1 << (max(tokens, _LEAST).bit_length() - 1)
