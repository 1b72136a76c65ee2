"""Trained weights as standard folders: PEFT's for an adapter, and transformers' for a whole model."""

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError
from safetensors.torch import load_file

from verigrad.model.build import load_base
from verigrad.model.pinning import ADAPTER_CONFIG, ADAPTER_WEIGHTS, weights_file
from verigrad.model.policy import Policy
from verigrad.store.files import remove_files, replacing_folder, write_json
from verigrad.store.integrity import checksums_of
from verigrad.store.run_folder import LINEAGE, adapter_files
from verigrad.types import Weights
from verigrad.util.errors import InputError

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
    if unmatched := sorted(stored.keys() ^ names.keys()):
        raise InputError(f"{folder}: adapts other layers than model.name and lora.targets give, as in {unmatched[0]}.")
    for saved, name in names.items():
        if stored[saved].shape != policy.parameters[name].shape:
            raise InputError(f"{folder}: was trained on another model than model.name: {saved} has another shape.")
    return {name: stored[saved] for saved, name in names.items()}


def _read_whole_model(folder: Path, policy: Policy) -> Weights:
    """Read a whole model's weights through transformers, which may name and tie them differently on disk."""
    stored = {
        name: value.detach() for name, value in load_base(str(folder), None, "float32", "cpu")[0].named_parameters()
    }
    for name, parameter in policy.parameters.items():
        if name not in stored or stored[name].shape != parameter.shape:
            raise InputError(f"{folder}: is another model than model.name: {name} differs.")
    return stored
