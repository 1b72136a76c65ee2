"""Merge an adapter into its base, as a model that transformers loads alone and that is safe to publish.

Its lineage and its model card hold no key, and a file's name in place of its path.
"""

import copy
import json
import logging
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from verigrad.config.credentials import OPTION_PIN
from verigrad.config.text_settings import Model
from verigrad.loop.runtime import Stages
from verigrad.report.view import escape
from verigrad.store.files import read_json, replacing_folder, write_json
from verigrad.text.settings import TextPipeline
from verigrad.text.trained_adapter import TrainedAdapter
from verigrad.text.view import accuracy_cell, gain_cell
from verigrad.types import Row
from verigrad.util.errors import InputError, RunError
from verigrad.util.redaction import hide

if TYPE_CHECKING:
    from verigrad.experiments.export_prompt import ExportedPrompt

logger = logging.getLogger(__name__)

_PART = r"[\w.@+%~${}#&-]+"
_PART_WITH_SPACES = r"[\w-]+(?: \w[\w-]*){1,3}(?=/)"
# Inside other text, such as a command. Only in an absolute path is a space taken for part of a folder's name.
_URL_OR_PATH = re.compile(
    r"(?P<url>\b(?!file:)\w+://[^\s/]\S*)"
    rf"|(?<![\w<\\])(?:(?:\w+://|~)?(?:/+(?:{_PART_WITH_SPACES}|{_PART}))+|{_PART}(?:/+{_PART})+)/?"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w-]+(?:\.\d[\w-]*)*")


def export_merged(adapter: TrainedAdapter, out: Path, stages: Stages | None = None) -> None:
    """`stages` are a workspace's own, for scoring plain messages."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: exists and is not an empty folder. Choose another, or delete it.")
    if adapter.run and out.resolve().is_relative_to(adapter.run.path):
        raise InputError(f"{out}: is inside the run folder, which DVC tracks whole. Choose a folder outside it.")
    config = adapter.pinned()
    names = PublicNames(adapter)
    examples = [
        {
            "source": names.of(task["source"]),
            "question": config.prompt.asked(task),
            "answer": config.prompt.answered(task),
            **({"transcript": json.loads(task["transcript"])} if task["transcript"] else {}),
        }
        for task in adapter.shown_examples
    ]
    with replacing_folder(out) as staged:
        prompt, auto_class = _save_model(config, adapter, staged)
        # Under another name than an adapter's, since this folder is a model.
        write_json(staged / "adapter_lineage.json", names.lineage())
        write_json(staged / "examples.json", {"examples": examples})
        has_episodes = any("transcript" in row for row in examples) or (examples and config.episodes.examples)
        first_turn = None
        if config.episodes.has_tools or has_episodes:
            first_turn = "lost" if prompt.tools is None else "saved"
        if first_turn == "saved":
            _save_prompt(prompt, staged)
        if not (prompt.shortfall or config.has_turns):
            (staged / "Modelfile").write_text(prompt.modelfile(), encoding="utf-8")
        card = model_card(adapter, names, prompt, first_turn, _plain_scores(prompt, stages), auto_class=auto_class)
        (staged / "README.md").write_text(card, encoding="utf-8")
        for settings in staged.glob("*config.json"):
            _drop_local_paths(settings)
    if prompt.how_to_ask:
        logger.warning("%s", prompt.how_to_ask)


def _plain_scores(prompt: "ExportedPrompt", stages: Stages | None) -> Row | None:
    """Say what a plain chat message gets. Its scores are measured only if its prompt is not the scored one."""
    from verigrad.text.stages import TEXT_STAGES

    if prompt.needed_stop:
        logger.info("A request to a server needs `stop`: %s.", json.dumps(prompt.needed_stop))
    if not prompt.shortfall:
        logger.info("On every hold-out task, a plain chat message gives the prompt that was scored.")
        return None
    logger.warning("A plain chat message does not give the prompt that was scored, since %s.", prompt.shortfall)
    try:
        scores = prompt.score_plain_messages(stages or TEXT_STAGES)
    except (InputError, RunError) as error:
        # The model is worth having where its rewards or tools no longer run.
        logger.warning("What such a message gets could not be measured: %s", error)
        return None
    change = f", which differs from the run's score by {gain_cell(scores['change'])}" if scores["change"] else ""
    logger.info("Plain messages get %s of the hold-out right%s.", accuracy_cell(scores), change)
    logger.info("The model card shows how to send the scored prompt. docs/shipping.md has other ways.")
    return scores


def _save_prompt(prompt: "ExportedPrompt", folder: Path) -> None:
    """Write one task's prompt, since a few lines of code could not render tools and solved episodes as a run does."""
    ids = prompt.renderer.prompt_ids(prompt.sample)
    text = prompt.renderer.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    write_json(folder / "prompt.json", {"text": text, "ids": list(ids), "tools": prompt.tools})


def _save_model(config: TextPipeline, adapter: TrainedAdapter, folder: Path) -> tuple["ExportedPrompt", str]:
    """Write the weights and the tokenizer. Returns their prompt, and the name of the class that loads them."""
    from verigrad.experiments.export_prompt import ExportedPrompt
    from verigrad.model.architecture import auto_class_for, is_multimodal
    from verigrad.model.loading import load_policy

    logger.info("Loading %s.", config.model.name)
    # The plain path leaves the model's attention as transformers has it.
    plain = config.model.model_copy(update={"fast_path": False, "device": "cpu"})
    policy = load_policy(config.model_copy(update={"model": plain}), dequantized=True)
    prompt = ExportedPrompt(adapter, policy.tokenizer, policy.end_token_ids)
    # In bfloat16, the sum would round most of a small update away.
    merged = policy.model.float().merge_and_unload(safe_merge=True) if policy.has_adapter else policy.model
    merged.generation_config = prompt.generation_config(merged.generation_config)
    merged.save_pretrained(folder)
    tokenizer = copy.deepcopy(policy.tokenizer)
    named = tokenizer.chat_template
    tokenizer.chat_template = named | {"default": prompt.template} if isinstance(named, dict) else prompt.template
    tokenizer.save_pretrained(folder)
    if is_multimodal(merged.config):
        _copy_processor_settings(config.model, folder)
    return prompt, auto_class_for(merged.config).__name__


def _copy_processor_settings(model: Model, folder: Path) -> None:
    """Copy what prepares a multimodal model's images and sound. Servers ask for it even if they are given only text."""
    from transformers.utils import cached_file

    for name in ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"):
        # Without a connection, a file that the model lacks raises the same error as one that was never downloaded.
        with suppress(OSError):
            if found := cached_file(model.name, name, revision=model.revision):
                shutil.copyfile(found, folder / name)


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


class PublicNames:
    """Gives each of a run's files a name without its folders. Files with the same name are numbered."""

    def __init__(self, adapter: TrainedAdapter) -> None:
        data = adapter.lineage["data"]
        # An option's hash may be a password's.
        files = {name: pin for name, pin in data["files"].items() if not name.startswith(OPTION_PIN)}
        self._lineage = lineage = adapter.lineage | {"data": data | {"files": files}}
        model = adapter.config.model
        self.is_model_local = (model.revision or "").startswith("sha256:")
        paths = [name for name in files if os.path.exists(name) or not _HUB_NAME.fullmatch(name)]  # noqa: PTH110
        if self.is_model_local:
            paths.append(model.name)
        if lineage["parent"]:
            paths.append(lineage["parent"]["adapter"])
        self._names: dict[str, str] = {}
        for path in dict.fromkeys(paths):
            name = own = PurePath(os.path.abspath(path)).name  # noqa: PTH100 - a link keeps its own name
            number = 1
            while name in self._names.values():
                number += 1
                name = f"{number}-{own}"
            self._names[path] = name

    def of(self, text: str) -> str:
        """Take the folders out of a path, a source's label, `FILE.py:function`, or any text that has a path in it."""
        for path, name in self._names.items():
            if text == path or text.startswith((f"{path}:", f"{path} (")):
                return name + text.removeprefix(path)
        is_here = "/" in text.strip("/") and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111 - any text
        return PurePath(text).name if is_here else _URL_OR_PATH.sub(_last_name, text)

    def lineage(self) -> dict[str, Any]:
        """The adapter's lineage. One that release 0.1.0 wrote may hold keys too."""
        public: dict[str, Any] = self._within(hide(self._lineage))
        # What looks like a path in these is none.
        public["config"]["prompt"] = self._lineage["config"]["prompt"]
        public["pipeline"] = self._lineage["pipeline"]
        return public

    def _within(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.of(key): self._within(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(self._within, value))
        return self.of(value) if isinstance(value, str) else value


def _last_name(match: re.Match[str]) -> str:
    """A URL, a fraction and a name such as `org/model` stay whole, unless `org` is a folder here."""
    path = match[0]
    is_name = _HUB_NAME.fullmatch(path) and not os.path.isdir(path.partition("/")[0])  # noqa: PTH112 - any text
    return path if match["url"] or is_name or re.fullmatch(r"[\d/.]+", path) else PurePath(path).name


def model_card(
    adapter: TrainedAdapter,
    names: PublicNames,
    prompt: "ExportedPrompt",
    first_turn: str | None,
    plain: Row | None,
    *,
    auto_class: str,
) -> str:
    """The README.md of an exported model. Where the card cannot build the prompt, `first_turn` is "saved" or "lost"."""
    from verigrad.model.chat_template import TODAY, template_of
    from verigrad.model.renderer import own_system

    config, lineage, template = adapter.config, adapter.lineage, template_of(prompt.renderer.tokenizer)
    chat = config.prompt.chat and bool(template.source)
    summary = read_json(adapter.run.summary) if adapter.run and adapter.run.summary.exists() else {}
    scores = summary.get(lineage["policy"])
    environment = Environment(
        loader=PackageLoader(__package__, "."), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"text": escape, "json": json.dumps, "python": repr, "public": names.of}
    return environment.get_template("model_card.md.jinja").render(
        config=config,
        lineage=lineage,
        # A user's algorithm is named by its class.
        tags=dict.fromkeys(phase.algorithm.name.rpartition(":")[2] for phase in config.by_phase.values()),
        base=names.of(config.model.name),
        on_hub=not names.is_model_local,
        before=summary.get("baseline"),
        after=scores if scores and scores["round"] == lineage["round"] else None,
        accuracy=accuracy_cell,
        chat=chat,
        first_turn=first_turn,
        thinks=bool(template.marks),
        fixed_day=f"{TODAY:%d %B %Y}" if chat and "strftime_now" in template.source else None,
        shortfall=prompt.shortfall,
        plain=plain,
        stop=prompt.needed_stop,
        has_examples=bool(prompt.renderer.examples),
        auto_class=auto_class,
        how_to_ask=prompt.how_to_ask,
        sample=prompt.sample,
        system=own_system(prompt.sample) or config.prompt.system,
        messages=prompt.plain_chat(prompt.sample),
    )
