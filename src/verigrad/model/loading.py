"""Load the policy that a pipeline starts from, and read and write trained weights as standard folders."""

import json
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

from verigrad.config.text_settings import Model, TextSettings
from verigrad.model.architecture import is_multimodal, without_weights
from verigrad.model.build import load_base, load_dequantized, make_policy
from verigrad.model.device import choose_device, choose_dtype
from verigrad.model.pinning import ADAPTER_CONFIG, ADAPTER_WEIGHTS, weights_file
from verigrad.model.policy import Policy, context_length_of
from verigrad.model.stored_weights import renamed, without_idle_layers
from verigrad.store.files import remove_files, replacing_folder, write_json
from verigrad.store.integrity import checksums_of
from verigrad.store.run_folder import LINEAGE, adapter_files
from verigrad.types import Weights
from verigrad.util import ranks
from verigrad.util.errors import InputError
from verigrad.util.hashing import derive_seed

logger = logging.getLogger(__name__)

_FAST_FOR_ALL = 2e-4


def load_policy(config: TextSettings, *, dequantized: bool = False) -> Policy:
    """With `dequantized`, a base in 4 bits has the same values in ordinary layers."""
    model, lora = config.model, config.lora
    device = choose_device(model.device)
    dtype = choose_dtype(model.dtype, device)
    # In bfloat16, trained weights would round most updates away.
    is_mixed = dtype == "bfloat16" and not lora.enabled
    dtype = "float32" if is_mixed else dtype
    is_sharded = model.parallel == "fsdp" and ranks.count() > 1
    commit = _commit_of(model)
    if model.quantization and dequantized:
        base = load_dequantized(model.name, commit, dtype)
    else:
        base = load_base(model.name, commit, dtype, "cpu" if is_sharded else device, nf4=bool(model.quantization))
    policy = make_policy(
        *base,
        lora,
        seed=derive_seed(config.seed, "adapter"),
        fast=model.fast_path,
        revision=commit,
        checkpointing=model.activation_checkpointing,
        shard_on=device if is_sharded else None,
        mixed_precision=is_mixed,
    )
    if not lora.enabled and max(each.training.learning_rate for each in config.by_phase.values()) > _FAST_FOR_ALL:
        logger.warning("Without an adapter, a training.learning_rate over %g often ruins a model.", _FAST_FOR_ALL)
    if lora.start:
        policy.start_from(read_adapter(Path(lora.start), policy))
    return policy


def untrained_weights(policy: Policy, model: Model) -> Weights:
    """The weights with which the policy is `model.name` itself, whatever `lora.start` says."""
    if policy.has_adapter:
        return {name: value.new_zeros(value.shape) for name, value in policy.initial_weights.items()}
    base, _ = load_base(model.name, _commit_of(model), "float32", "cpu")
    return {name: value.detach() for name, value in base.named_parameters()}


@dataclass(frozen=True)
class Outline:
    """What is known of a model without reading its weights."""

    name: str
    tokenizer: Any
    settings: Any

    @property
    def context(self) -> int | None:
        return context_length_of(self.settings)

    @cached_property
    def weights(self) -> int:
        """How many it has. Counting builds the model's layers, which takes seconds."""
        with _loading(self.name):
            return int(without_weights(self.settings).num_parameters())


def outline_of(model: Model) -> Outline:
    source: dict[str, Any] = {"revision": _commit_of(model), "trust_remote_code": False}
    with _loading(model.name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name, **source)
        return Outline(model.name, tokenizer, transformers.AutoConfig.from_pretrained(model.name, **source))


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"model.name: '{name}' does not load as a causal language model: {cause}") from error


def _commit_of(model: Model) -> str | None:
    """A folder's revision is only a hash. A Hub commit is saved with the adapter, so PEFT loads the same base."""
    return None if Path(model.name).is_dir() else model.revision


# With other values for these, the same weights would mean something else.
_MEANING = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


class Savable(Protocol):
    def using(self, weights: Weights) -> AbstractContextManager[None]: ...

    def save(self, folder: Path) -> None: ...


def write_adapter(folder: Path, policy: Savable, weights: Weights, lineage: dict[str, Any]) -> None:
    with replacing_folder(folder) as staged, policy.using(weights):
        policy.save(staged)
        write_json(staged / LINEAGE, lineage | {"checksums": checksums_of(staged)})
        remove_adapter(folder)


def remove_adapter(folder: Path) -> None:
    """Delete the files that verigrad saved there, and no others."""
    # The lineage goes last, since it says which those are.
    remove_files(folder, sorted(adapter_files(folder), key=lambda name: name == LINEAGE))


def read_adapter(folder: Path, policy: Policy) -> Weights:
    """Read a folder's trained weights, and refuse those of another shape than the policy's."""
    is_whole = weights_file(folder).name != ADAPTER_WEIGHTS
    if is_whole == policy.has_adapter:
        holds = (
            "a whole model. Give it as model.name" if is_whole else "an adapter. `verigrad export` makes a model of it"
        )
        raise InputError(f"{folder}: lora.enabled is {'on' if is_whole else 'off'}, but this holds {holds}.")
    if is_whole:
        return _read_whole_model(folder, policy)
    try:
        settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        stored = load_file(folder / ADAPTER_WEIGHTS)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{folder}: is not a readable adapter ({error}).") from error
    for name in _MEANING:
        found, wanted = settings.get(name), getattr(policy.model.peft_config["default"], name)
        if (found or None) != (wanted or None):
            raise InputError(f"{folder / ADAPTER_CONFIG}: {name} is {found}, but the pipeline's `lora` gives {wanted}.")
    # PEFT leaves the adapter's name out of what it saves.
    names = {name.replace(".default.", "."): name for name in policy.parameters}
    stored = without_idle_layers(renamed(stored, names), names)
    # A kind of layer that the adapter has nothing for stays as the base has it.
    kinds = set(map(_kind_of_layer, stored))
    for saved in (each for each in names if _kind_of_layer(each) not in kinds):
        start = policy.initial_weights[names[saved]]
        stored[saved] = start.new_zeros(start.shape) if ".lora_B." in saved else start.clone()
    if unmatched := sorted(stored.keys() ^ names.keys()):
        raise InputError(f"{folder}: adapts other layers than model.name and lora.targets give, as in {unmatched[0]}.")
    for saved, name in names.items():
        if stored[saved].shape != policy.parameters[name].shape:
            raise InputError(f"{folder}: was trained on another model than model.name: {saved} has another shape.")
    return {name: stored[saved] for saved, name in names.items()}


def _kind_of_layer(name: str) -> str:
    """Such as "q_proj"."""
    return name.partition(".lora_")[0].rpartition(".")[2]


def _read_whole_model(folder: Path, policy: Policy) -> Weights:
    """Read a whole model's weights through transformers, which may name and tie them differently on disk."""
    model, _ = load_base(str(folder), None, "float32", "cpu")
    stored = {name: value.detach() for name, value in model.named_parameters()}
    if is_multimodal(policy.model.config) and not is_multimodal(model.config):
        text = set(policy.model.get_decoder().parameters())
        others = {
            name: policy.initial_weights[name].clone() for name, each in policy.parameters.items() if each not in text
        }
        stored = others | renamed(stored, policy.parameters)
    for name, parameter in policy.parameters.items():
        if name not in stored or stored[name].shape != parameter.shape:
            raise InputError(f"{folder}: is another model than model.name: {name} differs.")
    return stored
