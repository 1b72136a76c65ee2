"""The README.md of an exported model."""

import json
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from verigrad.report import markdown, wording
from verigrad.results.adapter import TrainedAdapter
from verigrad.store.files import read_json


def model_card(adapter: TrainedAdapter, *, chat: bool) -> str:
    config, lineage = adapter.config, adapter.lineage
    summary = read_json(adapter.run.summary) if adapter.run and adapter.run.summary.exists() else {}
    scores = summary.get(lineage["policy"])
    is_folder = Path(config.model.name).is_dir()
    environment = Environment(
        loader=PackageLoader("verigrad.results", "."), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"text": markdown.escape, "json": json.dumps, "python": repr}
    return (
        environment.get_template("model_card.md.jinja").render(
            config=config,
            lineage=lineage,
            # A card is for publishing, so it gives a folder's name and not its path.
            base=Path(config.model.name).resolve().name if is_folder else config.model.name,
            on_hub=not is_folder,
            before=summary.get("baseline"),
            after=scores if scores and scores["round"] == lineage["round"] else None,
            accuracy=wording.accuracy_cell,
            chat=chat,
            sample=adapter.split("validation").slice(0, 1).to_pylist()[0],
        )
        + "\n"
    )
