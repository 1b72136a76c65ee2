"""Hold a deployment's parameters to the workspace: whoever starts a run need not be the one who wrote its code."""

import os
import symtable
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from verigrad.config.control import Environment
from verigrad.config.schema import Pipeline
from verigrad.config.values import Section
from verigrad.errors import InputError
from verigrad.user_code import file_of, names_function
from verigrad.workspace import Workspace

# Each of these may be a link to a larger disk.
_OWN_FOLDERS = (".", "data", "data/runs", "data/comparisons")
_PACKAGE = Path(__file__).resolve().parents[1]


class _Outside(NamedTuple):
    key: str
    code: tuple[str | None, ...]
    cause: str


def check_parameters(workspace: Workspace, name: str, overrides: Sequence[str], out: Path | None) -> None:
    """Refuse a folder outside the workspace, and outside code that pipelines.yaml does not name. Nothing is run."""
    if out and not _is_inside(out, workspace.root):
        raise InputError(f"out: {out} is outside the workspace, where a deployment may not write. Try data/runs/NAME.")
    if not overrides:
        return
    asked_for = list(_outside_code(workspace.pipelines.resolve(name, overrides), workspace.root))
    allowed = _named_in_pipelines_file(workspace) if asked_for else set()
    for each in asked_for:
        if each.code not in allowed:
            raise InputError(
                f"overrides: {each.key}: {each.cause}. A deployment runs such code only if pipelines.yaml names it."
            )


def _named_in_pipelines_file(workspace: Workspace) -> set[tuple[str | None, ...]]:
    pipelines, names = workspace.pipelines, list(workspace.pipelines.names)
    # A fault in another pipeline is no reason to stop this one.
    for comparison in pipelines.comparison_names:
        with suppress(InputError):
            names += [f"{comparison}/{arm}" for arm in pipelines.comparison(comparison).arms]
    named: set[tuple[str | None, ...]] = set()
    for name in names:
        with suppress(InputError):
            named.update(each.code for each in _outside_code(pipelines.resolve(name), workspace.root))
    return named


def _outside_code(config: Section, root: Path) -> Iterator[_Outside]:
    if isinstance(config, Pipeline) and (config.sampler.vllm.command or config.sampler.vllm.arguments):
        vllm, model = config.sampler.vllm, config.model
        # With the model, since a command or its arguments may tell vLLM to trust a model's code.
        program = (vllm.command, *vllm.arguments, model.name, model.revision)
        yield _Outside("sampler.vllm", program, "its command and arguments, with this model, could run any program")
    for key, section in _sections(config):
        name = str(getattr(section, "name", ""))
        if names_function(name):
            if not _is_inside(file_of(name), root) or _is_installed(file_of(name), root):
                yield _Outside(key, (name,), f"{name} is not among the workspace's own files")
            elif not _is_defined_in_its_file(name):
                yield _Outside(key, (name,), f"{name} is not defined in that file")
        elif isinstance(section, Environment) and ":" in name:
            yield _Outside(key, (name,), f"{name} would have Gymnasium import a module")


def _sections(value: object, *path: str) -> Iterator[tuple[str, Section]]:
    """Every section at any depth, with its key."""
    if isinstance(value, Section):
        yield ".".join(path), value
    if isinstance(value, Section | dict):
        for key, inner in dict(value).items():
            yield from _sections(inner, *path, key)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _sections(inner, *path)


def _is_inside(path: Path, root: Path) -> bool:
    """Both as it is written and where it leads, since a link that lies outside could be changed after this."""
    if "\0" in str(path):
        return False
    own = [os.path.realpath(root / folder) for folder in _OWN_FOLDERS]
    forms = (os.path.normpath(root / path), os.path.realpath(root / path))
    return all(any(Path(form).is_relative_to(folder) for folder in own) for form in forms)


def _is_installed(file: Path, root: Path) -> bool:
    """Whether it belongs to verigrad or to a Python environment. Either may lie in the workspace."""
    folders = [folder for folder in Path(os.path.realpath(root / file)).parents if folder not in root.parents]
    if _PACKAGE in folders:
        return True
    return any(folder.name == "site-packages" or os.path.isdir(folder / "conda-meta") for folder in folders)  # noqa: PTH112


def _is_defined_in_its_file(reference: str) -> bool:
    """A name that the file only imports, such as subprocess's `run`, would be called with the options."""
    try:
        source = file_of(reference).read_text(encoding="utf-8-sig", errors="replace")
        symbols = symtable.symtable(source, reference, "exec").get_symbols()
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{file_of(reference)}: cannot be read as Python: {error}.") from error
    own = {symbol.get_name() for symbol in symbols if symbol.is_assigned() and not symbol.is_imported()}
    return reference.rpartition(":")[2] in own
