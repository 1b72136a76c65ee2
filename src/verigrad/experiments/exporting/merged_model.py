"""Merge an adapter into its base, as a model that transformers loads alone."""

import json
import logging
from pathlib import Path
from typing import Any

from verigrad.experiments.exporting.publishing import PublicNames, model_card
from verigrad.store.files import replacing_folder, write_json
from verigrad.text.trained_adapter import TrainedAdapter
from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)


def export_merged(adapter: TrainedAdapter, out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: exists and is not an empty folder. Choose another, or delete it.")
    if adapter.run and out.resolve().is_relative_to(adapter.run.path):
        raise InputError(f"{out}: is inside the run folder, which DVC tracks whole. Choose a folder outside it.")
    config = adapter.pinned()

    from verigrad.model.loading import load_policy

    logger.info("Loading %s.", config.model.name)
    # The plain path leaves the model's attention as transformers has it.
    plain = config.model.model_copy(update={"fast_path": False, "device": "cpu"})
    policy = load_policy(config.model_copy(update={"model": plain}), dequantized=True)
    # In bfloat16, the sum would round most of a small update away.
    merged = policy.model.float().merge_and_unload(safe_merge=True) if policy.has_adapter else policy.model
    names = PublicNames(adapter)
    examples = [
        {
            "source": names.of(task["source"]),
            "question": config.prompt.asked(task),
            "answer": config.prompt.answered(task),
        }
        for task in adapter.split("examples").to_pylist()
    ]
    with replacing_folder(out) as staged:
        merged.save_pretrained(staged)
        policy.tokenizer.save_pretrained(staged)
        # Under another name than an adapter's, since this folder is a model.
        write_json(staged / "adapter_lineage.json", names.lineage())
        write_json(staged / "examples.json", {"examples": examples})
        chat = config.prompt.chat and bool(policy.tokenizer.chat_template)
        (staged / "README.md").write_text(model_card(adapter, names, chat=chat), encoding="utf-8")
        for settings in staged.glob("*config.json"):
            _drop_local_paths(settings)


def _drop_local_paths(file: Path) -> None:
    """transformers notes where a model or tokenizer was loaded from, and needs none of it to load them again."""

    def without_paths(section: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in section.items()
            if not (key.endswith("name_or_path") or (key.endswith("_file") and "/" in str(value)))
        }

    settings = json.loads(file.read_bytes(), object_hook=without_paths)
    file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
