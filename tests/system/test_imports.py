"""Imports point one way, as docs/architecture.md draws them. Those inside functions count too."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = ROOT / "src" / "verigrad"


def layers():
    """From the top. Each is a line of the picture, whose names come before its description."""
    picture = (ROOT / "docs" / "architecture.md").read_text().split("```")[1]
    return [line.partition("|")[0].split() for line in picture.splitlines() if line.strip()]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


PARTS = sorted(path.stem for path in LIBRARY.iterdir() if not path.name.startswith("_") and path.name != "py.typed")


def test_the_picture_has_every_part_once():
    assert sorted(name for layer in layers() for name in layer) == PARTS


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_from_the_layers_below_it(part):
    depth = {name: number for number, layer in enumerate(layers()) for name in layer}
    for path in [*LIBRARY.glob(f"{part}.py"), *LIBRARY.glob(f"{part}/**/*.py")]:
        for package, inner, *_ in ([*name.split("."), None] for name in imported_by(path)):
            assert package not in ("flows", "tasks"), f"{path} imports {package}"
            assert package != "prefect" or part in ("flows", "orchestration"), f"{path} imports Prefect"
            if package == "verigrad" and inner in depth and inner != part:
                assert depth[inner] > depth[part], f"{path} imports {inner}"


def test_what_a_workspace_copies_imports_only_what_the_docs_declare():
    files = [*ROOT.glob("flows/*.py"), *ROOT.glob("tasks/*.py")]
    used = {name for path in files for name in imported_by(path) if name.startswith("verigrad")}
    declared = (ROOT / "docs" / "prefect.md").read_text()
    assert used
    for module, _, name in (name.rpartition(".") for name in used - {"verigrad.flows"}):
        assert module == "verigrad.flows"
        assert f"| `{name}(" in declared or f"| `{name}`" in declared
