"""Imports point one way, as docs/architecture.md draws them. Those inside functions count too."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from verigrad.algorithms.registry import BUILT_IN

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = ROOT / "src" / "verigrad"


def layers():
    """From the top. Each is a line of the picture, whose names come before its description."""
    picture = (ROOT / "docs" / "architecture.md").read_text().partition("## The layout")[2].split("```")[1]
    return [line.partition("|")[0].split() for line in picture.splitlines() if line.strip()]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


PARTS = sorted(path.stem for path in LIBRARY.iterdir() if not path.name.startswith("_") and path.name != "py.typed")


def module_name(path):
    return ".".join(path.relative_to(LIBRARY.parent).with_suffix("").parts).removesuffix(".__init__")


def test_the_picture_has_every_part_once_and_fits_on_a_screen():
    assert sorted(name for layer in layers() for name in layer) == PARTS
    assert len(PARTS) <= 18
    assert len(layers()) <= 7


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_from_those_that_follow_it(part):
    order = [name for layer in layers() for name in layer]
    for path in [*LIBRARY.glob(f"{part}.py"), *LIBRARY.glob(f"{part}/**/*.py")]:
        for package, inner, *_ in ([*name.split("."), None] for name in imported_by(path)):
            assert package not in ("flows", "tasks"), f"{path} imports {package}"
            assert package != "prefect" or part in ("flows", "orchestration"), f"{path} imports Prefect"
            if package == "verigrad" and inner in order:
                assert order.index(inner) >= order.index(part), f"{path} imports {inner}"
                assert (part, inner) != ("text", "control"), f"{path} imports the other kind"


def test_no_modules_import_one_another_in_a_circle():
    paths = {module_name(path): path for path in LIBRARY.rglob("*.py")}
    graph = {}
    for module, path in paths.items():
        targets = {name if name in paths else name.rpartition(".")[0] for name in imported_by(path)}
        graph[module] = targets & paths.keys() - {module}
    # It raises if there is a circle.
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths)


def test_two_modules_share_a_name_only_where_each_kind_has_its_own():
    homes = defaultdict(list)
    for module in map(module_name, LIBRARY.rglob("*.py")):
        homes[module.rpartition(".")[2]].append(module.split(".")[1:2])
    for name, parts in homes.items():
        shared = [part for part in parts if part not in (["text"], ["control"])]
        assert len(shared) <= 1, name
        assert max(parts.count(["text"]), parts.count(["control"])) <= 1, name


def test_only_the_default_algorithm_is_named_outside_its_folder():
    classes = {f"verigrad.algorithms.{name.replace('-', '_')}." for name in BUILT_IN}
    outside = (path for path in LIBRARY.rglob("*.py") if path.parent.name != "algorithms")
    named = {
        (module_name(path), name) for path in outside for name in imported_by(path) if name.startswith(tuple(classes))
    }
    assert named == {("verigrad.text.settings", "verigrad.algorithms.grpo.Grpo")}


def test_the_files_that_the_tour_names_exist():
    named = re.findall(r"\*\*`(\S+)`\*\*", (ROOT / "docs" / "architecture.md").read_text())
    assert len(named) == 12
    assert [name for name in named if not (LIBRARY / name).is_file()] == []


def test_what_a_workspace_copies_imports_only_what_the_docs_declare():
    files = [*ROOT.glob("flows/*.py"), *ROOT.glob("tasks/*.py")]
    used = {name for path in files for name in imported_by(path) if name.startswith("verigrad")}
    declared = (ROOT / "docs" / "prefect.md").read_text()
    assert used
    for module, _, name in (name.rpartition(".") for name in used - {"verigrad.flows"}):
        assert module == "verigrad.flows"
        assert f"| `{name}(" in declared or f"| `{name}`" in declared
