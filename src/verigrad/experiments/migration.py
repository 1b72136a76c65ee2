"""Work out what release 0.1.0 did not store in config.json: which keys were stated, and the results' keys.

It hashed the settings that differed from its defaults, with any API keys in them.
"""

import json
from pathlib import Path
from typing import Any

from verigrad.loop.plan import flatten
from verigrad.store.files import DamagedError, read_json
from verigrad.store.run_folder import RunFolder
from verigrad.util.hashing import digest
from verigrad.util.redaction import hide

# By kind and then by section. It never changes.
_DEFAULTS = Path(__file__).with_name("defaults-0.1.0.json")


def migrate(settings: dict[str, Any], kind: str, folder: RunFolder) -> dict[str, Any]:
    """Return the entries that its config.json lacks. Without its plan/, no rounds can be tied to its settings."""
    defaults = json.loads(_DEFAULTS.read_text(encoding="utf-8"))[kind]
    stated = sorted(flatten(hide(_without_defaults(settings, "pipeline", defaults))))
    try:
        train, tasks = (read_json(folder.plan(step)) for step in ("train", "tasks"))
        del train["task_code"], tasks["task_code"]
    except (DamagedError, KeyError):
        return {"stated": stated, "sources": [], "keys": {}}
    holdout = {"seed": tasks["seed"]}
    for section, values in _without_defaults(tasks, "pipeline", defaults).items():
        is_section = isinstance(values, dict)
        holdout |= {f"{section}.{key}": value for key, value in values.items()} if is_section else {section: values}
    keys = {
        "train": digest(_without_defaults(train, "pipeline", defaults) | {"rounds": None}),
        "holdout_split": digest(holdout),
        "other_splits": digest({key: value for key, value in holdout.items() if key != "evaluation.size"}),
    }
    return {"stated": stated, "sources": train["sources"], "keys": keys}


def _without_defaults(values: Any, section: str, defaults: dict[str, Any]) -> Any:
    if isinstance(values, list):
        return [_without_defaults(entry, section, defaults) for entry in values]
    if not isinstance(values, dict):
        return values
    if section == "phases":
        return {name: _without_defaults(phase, "phase", defaults) for name, phase in values.items()}
    usual = defaults.get(values["name"] if section == "algorithm" else section)
    if usual is None:
        return values
    changed = {}
    for key, value in values.items():
        if key in usual and value == usual[key]:
            continue
        part = _without_defaults(value, f"{section}.{key}" if f"{section}.{key}" in defaults else key, defaults)
        # A section that holds only defaults was left out, unless it is off by default.
        if part != {} or value == {} or key in usual:
            changed[key] = part
    return changed
