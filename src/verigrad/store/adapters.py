"""Adapter weights as standard PEFT folders."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from verigrad.errors import InputError
from verigrad.policy.locate import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from verigrad.policy.policy import Policy, Weights
from verigrad.store.files import replacing_folder, write_json
from verigrad.store.run_folder import LINEAGE

# With other values for these, the same weights would mean something else.
_MEANING = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


def write_adapter(folder: Path, policy: Policy, weights: Weights, lineage: dict[str, Any]) -> None:
    with replacing_folder(folder) as staged, policy.using(weights):
        policy.model.save_pretrained(staged, save_embedding_layers=False)
        # PEFT's model card is a blank form.
        (staged / "README.md").unlink(missing_ok=True)
        write_json(staged / LINEAGE, lineage)


def read_adapter(folder: Path, policy: Policy) -> Weights:
    """Refuses an adapter of another shape than the policy's."""
    try:
        settings, stored = json.loads((folder / ADAPTER_CONFIG).read_bytes()), load_file(folder / ADAPTER_WEIGHTS)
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
