"""Hold a deployment's parameters to the workspace: whoever starts a run need not be the one who wrote its code."""

import json
import os
import re
import symtable
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from verigrad.config.credentials import functions_in, leaves, sections_in
from verigrad.config.schema import Pipeline
from verigrad.config.values import Section
from verigrad.config.yaml_document import parse_yaml
from verigrad.control.settings import Environment
from verigrad.experiments.workspace import Workspace
from verigrad.loop.plan import flatten
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError
from verigrad.util.paths import PACKAGE
from verigrad.util.redaction import hide, variable_in
from verigrad.util.user_code import file_of, names_function

# Each of these may be a link to a larger disk.
_OWN_FOLDERS = (".", "data", "data/runs", "data/comparisons")

_ADDRESS_NAME = re.compile(r"(?:ur[li]|host(?:name)?|[._]port|^port|endpoint|server|proxy|address|api_?base)s?$", re.I)


class _Outside(NamedTuple):
    """Something that overrides may ask for only if pipelines.yaml has the same `code`."""

    key: str
    code: tuple[str | None, ...]
    cause: str


def check_parameters(workspace: Workspace, name: str, overrides: Sequence[str], out: Path | None) -> None:
    """Refuse an outside folder, and outside code or a use of a key that pipelines.yaml lacks. Nothing is run."""
    if out and not _is_inside(out, workspace.root):
        raise InputError(f"out: {out} is outside the workspace, where a deployment may not write. Try data/runs/NAME.")
    if not overrides:
        return
    # First, since validating a pipeline loads its algorithm's file.
    _refuse_unnamed(workspace, list(_outside_algorithms(overrides, workspace.root)))
    _refuse_unnamed(workspace, list(_restricted(workspace.pipelines.resolve(name, overrides), workspace.root)))


def _refuse_unnamed(workspace: Workspace, asked_for: Sequence[_Outside]) -> None:
    allowed = _named_in_pipelines_file(workspace) if asked_for else set()
    refused = next((each for each in asked_for if each.code not in allowed), None)
    if refused:
        raise InputError(
            f"overrides: {refused.key}: {refused.cause}. A deployment allows that only if pipelines.yaml names it."
        )


def _named_in_pipelines_file(workspace: Workspace) -> set[tuple[str | None, ...]]:
    named: set[tuple[str | None, ...]] = set()
    for name in workspace.pipelines.gather_all():
        # A fault in another pipeline is no reason to stop this one.
        with suppress(InputError):
            named.update(each.code for each in _restricted(workspace.pipelines.resolve(name), workspace.root))
    return named


def _restricted(config: Pipeline, root: Path) -> Iterator[_Outside]:
    yield from _outside_code(config, root)
    yield from _uses_of_keys(config)
    yield from _trackers(config, root)


def _trackers(config: Pipeline, root: Path) -> Iterator[_Outside]:
    for tracker in config.tracking:
        if tracker.name != "tensorboard":
            cause = f"{tracker.name} would send the run, with any key of its client's, to this place"
            yield _Outside("tracking", (tracker.name, tracker.uri, tracker.project), cause)
        if tracker.folder and not _is_inside(Path(tracker.folder), root):
            yield _Outside("tracking", (tracker.name, tracker.folder), f"{tracker.folder} is outside the workspace")


def _uses_of_keys(config: Section) -> Iterator[_Outside]:
    if isinstance(config, TextPipeline) and os.environ.get("VLLM_API_KEY"):
        for url in config.sampler.vllm.urls:
            yield _Outside("sampler.vllm.urls", ("vllm", url), f"{url} would be sent VLLM_API_KEY")
    for key, entry in functions_in(config):
        name = entry.name
        options = entry.options
        if hide(options) != options or any(variable_in(value) for _, value in leaves(options)):
            # All of them, since any option might say where the key goes.
            cause = f"{name} would be given a key or an environment variable, with these very options"
            yield _Outside(key, (name, json.dumps(options, sort_keys=True)), cause)
        for place, value in leaves(options):
            if "://" in str(value) or _ADDRESS_NAME.search(place):
                cause = f"{name} may read a key itself, and its option {place} would say where that goes"
                yield _Outside(key, (name, place, str(value)), cause)


def _outside_code(config: Section, root: Path) -> Iterator[_Outside]:
    if isinstance(config, TextPipeline) and (config.sampler.vllm.command or config.sampler.vllm.arguments):
        vllm = config.sampler.vllm
        # With the model, since a command or its arguments may tell vLLM to trust a model's code.
        program = (vllm.command, *vllm.arguments, config.model.name, config.model.revision)
        yield _Outside("sampler.vllm", program, "its command and arguments, with this model, could run any program")
    if isinstance(config, TextPipeline):
        for tool in filter(names_function, config.episodes.tools):
            yield from _outside_file("episodes.tools", tool, root)
        if config.episodes.environment:
            yield from _outside_file("episodes.environment", config.episodes.environment, root)
    for key, section in sections_in(config):
        name = str(getattr(section, "name", ""))
        if names_function(name):
            yield from _outside_file(key, name, root)
        elif isinstance(section, Environment) and ":" in name:
            yield _Outside(key, (name,), f"{name} would have Gymnasium import a module")


def _outside_algorithms(overrides: Sequence[str], root: Path) -> Iterator[_Outside]:
    for override in overrides:
        path, _, text = override.partition("=")
        for key, value in flatten({path.strip(): parse_yaml(text, f"--set {path}").data}).items():
            section = key.removesuffix(".name")
            if section.endswith("algorithm") and names_function(str(value)):
                yield from _outside_file(section, str(value), root)


def _outside_file(key: str, reference: str, root: Path) -> Iterator[_Outside]:
    if not _is_inside(file_of(reference), root) or _is_installed(file_of(reference), root):
        yield _Outside(key, (reference,), f"{reference} is not among the workspace's own files")
    elif not _is_defined_in_its_file(reference):
        yield _Outside(key, (reference,), f"{reference} is not defined in that file")


def _is_inside(path: Path, root: Path) -> bool:
    """Whether a path is in the workspace, both as written and where it leads, since a link could change later."""
    if "\0" in str(path):
        return False
    own = [os.path.realpath(root / folder) for folder in _OWN_FOLDERS]
    forms = (os.path.normpath(root / path), os.path.realpath(root / path))
    return all(any(Path(form).is_relative_to(folder) for folder in own) for form in forms)


def _is_installed(file: Path, root: Path) -> bool:
    """Whether it belongs to verigrad or to a Python environment. Either may lie in the workspace."""
    folders = [folder for folder in Path(os.path.realpath(root / file)).parents if folder not in root.parents]
    if PACKAGE in folders:
        return True
    return any(folder.name == "site-packages" or os.path.isdir(folder / "conda-meta") for folder in folders)  # noqa: PTH112


def _is_defined_in_its_file(reference: str) -> bool:
    """Whether the file defines the name. One that it only imports, such as subprocess's `run`, must not be called."""
    try:
        source = file_of(reference).read_text(encoding="utf-8-sig", errors="replace")
        symbols = symtable.symtable(source, reference, "exec").get_symbols()
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{file_of(reference)}: cannot be read as Python: {error}.") from error
    own = {symbol.get_name() for symbol in symbols if symbol.is_assigned() and not symbol.is_imported()}
    return reference.rpartition(":")[2] in own
