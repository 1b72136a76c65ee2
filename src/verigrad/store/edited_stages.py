"""Hash the stages of a workspace where they differ from verigrad's own."""

import ast
import sys
from collections.abc import Iterable
from pathlib import Path

from verigrad.util.errors import InputError
from verigrad.util.hashing import digest
from verigrad.util.paths import TEMPLATE

_PACKAGES = ("tasks", "flows")
_LOGGING = ("get_run_logger().", "logger.", "logging.", "print(")


def pin_stages(functions: Iterable[object]) -> dict[str, str]:
    """Hash the edited files that define these functions or Prefect tasks."""
    modules = {getattr(getattr(function, "fn", function), "__module__", "") for function in functions}
    own = sorted(name for name in modules if name.partition(".")[0] in _PACKAGES)
    if not own:
        return {}
    return pin_modules(Path(sys.modules[own[0].partition(".")[0]].__path__[0]).parent, own)


def pin_modules(root: Path, modules: Iterable[str]) -> dict[str, str]:
    """Hash the edited files among `modules`, and among the modules of tasks/ and flows/ that they import."""
    pins, pending = {}, list(modules)
    for module in pending:
        stem = module.replace(".", "/")
        for name in (f"{stem}.py", f"{stem}/__init__.py"):
            if not (root / name).is_file():
                continue
            tree = _behaviour(root / name)
            if not (TEMPLATE / name).is_file() or ast.dump(tree) != ast.dump(_behaviour(TEMPLATE / name)):
                pins[name] = digest(ast.unparse(tree))
            pending += [
                each
                for each in _imports(tree, module.partition(".")[0])
                if each.partition(".")[0] in _PACKAGES and each not in pending
            ]
    return dict(sorted(pins.items()))


def _imports(tree: ast.AST, package: str) -> set[str]:
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = ".".join(filter(None, [package if node.level else "", node.module]))
            found |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
    return found


def _behaviour(path: Path) -> ast.AST:
    try:
        tree: ast.AST = _WithoutRemarks().visit(ast.parse(path.read_bytes()))
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: is not valid Python: {error.msg}.") from error
    return tree


class _WithoutRemarks(ast.NodeTransformer):
    """Drops what cannot change a result: docstrings, lines that log, and a task's options, such as its retries."""

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) or ast.unparse(node).startswith(_LOGGING) else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [each for each in node.decorator_list if not ast.unparse(each).startswith("task(")]
        return self.generic_visit(node)
