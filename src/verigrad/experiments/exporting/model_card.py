"""The README.md of an exported model."""

import json

from jinja2 import Environment, PackageLoader, StrictUndefined

from verigrad.experiments.exporting.publishing import PublicNames
from verigrad.report import markdown
from verigrad.store.files import read_json
from verigrad.text.trained_adapter import TrainedAdapter
from verigrad.text.view import accuracy_cell


def model_card(adapter: TrainedAdapter, names: PublicNames, *, chat: bool) -> str:
    config, lineage = adapter.config, adapter.lineage
    summary = read_json(adapter.run.summary) if adapter.run and adapter.run.summary.exists() else {}
    scores = summary.get(lineage["policy"])
    environment = Environment(
        loader=PackageLoader("verigrad.experiments.exporting", "."), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"text": markdown.escape, "json": json.dumps, "python": repr, "public": names.of}
    return (
        environment.get_template("model_card.md.jinja").render(
            config=config,
            lineage=lineage,
            base=names.of(config.model.name),
            on_hub=not names.is_model_local,
            before=summary.get("baseline"),
            after=scores if scores and scores["round"] == lineage["round"] else None,
            accuracy=accuracy_cell,
            chat=chat,
            sample=adapter.split("validation").slice(0, 1).to_pylist()[0],
        )
        + "\n"
    )
