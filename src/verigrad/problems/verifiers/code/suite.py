"""Turn tests of a function into one program that reports on each of them. It is parsed here, and never run."""

import ast
import builtins
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from verigrad.problems.verifiers.code.remote_calls import CASE
from verigrad.problems.verifiers.code.task_tests import TaskTests

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
# Tests that import the answer call it one of these.
_ANSWER_MODULES = ("solution", "candidate", "answer")
# JSON has no tuples and no keys but texts, and APPS wraps some of its expected values in a list.
_SAME_AS_JSON = """
def _same(value, expected):
    value = __import__("json").loads(__import__("json").dumps(value))
    return value == expected or ({wrapped} and [value] == expected)
"""
_RUN_METHOD = """
def _run_method(test):
    result = __import__("unittest").TestResult()
    __import__("unittest").TestSuite([test]).run(result)
    assert result.wasSuccessful()
"""


class Suite(NamedTuple):
    # What runs before the tests on their side: imports, and helpers that the prompt defines.
    preamble: str
    program: str
    # The source of each test, by its number.
    cases: tuple[str, ...]
    # What the tests take from the answer, with the function under test first.
    names: tuple[str, ...]


def parsed(source: str) -> ast.Module | None:
    """The source's tree, or None if it is not Python."""
    try:
        return parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def build_suite(tests: TaskTests, prompt: str = "", reference: str = "") -> Suite:
    """`prompt` is the code that the answer completes, if any. Of the `reference` answer only imports are used."""
    sources = tests.sources or _as_asserts(tests)
    try:
        body = [statement for source in (tests.setup, *sources) for statement in parse(source.strip()).body]
    except SyntaxError as error:
        raise ValueError(f"the task's tests are not Python: {error.msg}") from error
    if not tests.sources:
        is_wrapped = all(isinstance(pair.expected, list) and len(pair.expected) == 1 for pair in tests.pairs)
        body = parse(_SAME_AS_JSON.format(wrapped=is_wrapped)).body + body
    body = [statement for outer in body for statement in _standing_alone(outer)]
    _refuse_idle_tests(body)
    # These go first, or they could replace the function under test.
    starred = [node for node in body if isinstance(node, ast.ImportFrom) and node.names[0].name == "*"]
    cases: list[str] = []
    body = _with_cases([node for node in body if node not in starred], tests.entry_point, cases)

    given = parsed(prompt) or ast.Module([], [])
    imports = [node for node in (parsed(reference) or ast.Module([], [])).body if isinstance(node, _IMPORTS)]
    free = _free_names(body)
    entry = _entry_of(tests.entry_point, body, free - _bound(given.body) - _bound(imports))
    free -= {entry}
    preamble = [prompt] if free & _bound(given.body) else []
    preamble += [ast.unparse(node) for node in imports if free & _bound([node])]
    preamble += map(ast.unparse, starred)
    free -= _bound(given.body) | _bound(imports) | set(vars(builtins))
    # A test that says `math.isclose` must not get its `math` from the answer.
    modules = free & sys.stdlib_module_names & _dotted_names(body)
    preamble += [f"import {name}" for name in sorted(modules)]
    program = ast.unparse(ast.fix_missing_locations(ast.Module(body, [])))
    return Suite("\n".join(preamble), program, tuple(cases), (entry, *sorted(free - modules)))


def _as_asserts(tests: TaskTests) -> list[str]:
    calls = (f"{tests.entry_point}({', '.join(map(repr, pair.given))})" for pair in tests.pairs)
    return [f"assert _same({call}, {pair.expected!r})" for call, pair in zip(calls, tests.pairs, strict=True)]


def _with_cases(body: list[ast.stmt], entry_point: str, cases: list[str]) -> list[ast.stmt]:
    """Put each test in a block that reports on it, call the functions that hold tests, and list them in `cases`."""

    def case(statements: list[ast.stmt], shown: ast.AST) -> ast.stmt:
        cases.append(ast.unparse(shown))
        return ast.With([ast.withitem(ast.parse(f"{CASE}({len(cases) - 1})", mode="eval").body)], statements)

    def each_apart(statements: list[ast.stmt]) -> list[ast.stmt]:
        return [case([statement], statement) if _is_test(statement) else statement for statement in statements]

    called = {node.func.id for node in _walk(body) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    program = each_apart(body)
    for node in body:
        if isinstance(node, ast.FunctionDef) and node.name == "check" and len(node.args.args) == 1:
            is_split = any(map(_is_test, node.body))
            node.body = each_apart(node.body) if is_split else [case(node.body, node)]
            if "check" not in called and not entry_point:
                raise ValueError("the task has a `check` function, and no `entry_point` to say what it checks")
            program += [] if "check" in called else parse(f"check({entry_point})").body
        elif isinstance(node, ast.FunctionDef) and node.name.startswith("test") and node.name != entry_point:
            if node.name in called and not node.args.args:
                node.body = [case(node.body, node)]
            elif node.name not in called:
                if node.args.args:
                    raise ValueError(f"the test {node.name} takes arguments, and there is no pytest to give them")
                program.append(case(parse(f"{node.name}()").body, node))
        elif isinstance(node, ast.ClassDef) and _is_test_case(node, body):
            program += parse(_RUN_METHOD).body
            for name, method in _test_methods(node, body).items():
                program.append(case(parse(f"_run_method({node.name}({name!r}))").body, method))
    # Tests that leave their asserts to a helper count as one.
    return program if cases else [case(program, ast.Module(body, []))]


def _lineage(kind: ast.ClassDef, body: list[ast.stmt]) -> list[ast.ClassDef]:
    """Those of a class's ancestors that the tests define, and then the class."""
    names = {ast.unparse(base) for base in kind.bases}
    bases = [node for node in body[: body.index(kind)] if isinstance(node, ast.ClassDef) and node.name in names]
    return [*(ancestor for base in bases for ancestor in _lineage(base, body)), kind]


def _is_test_case(kind: ast.ClassDef, body: list[ast.stmt]) -> bool:
    return any("TestCase" in ast.unparse(base) for each in _lineage(kind, body) for base in each.bases)


def _test_methods(kind: ast.ClassDef, body: list[ast.stmt]) -> dict[str, ast.stmt]:
    methods = (node for each in _lineage(kind, body) for node in each.body if isinstance(node, _FUNCTIONS))
    return {method.name: method for method in methods if method.name.startswith("test")}


def _refuse_idle_tests(body: list[ast.stmt]) -> None:
    """Refuse what is written as a test and could fail no answer, since a wrong one would be paid."""
    nodes = list(_walk(body))
    statements = [node.value for node in nodes if isinstance(node, ast.Expr)]
    for value in statements:
        if isinstance(value, ast.Compare):
            raise ValueError(f"the test `{ast.unparse(value)}` lacks its `assert`")
    for node in nodes:
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) and node.test.elts:
            raise ValueError(f"the test `{ast.unparse(node)}` is always true. Remove its outer brackets")

    dropped = {value.func for value in statements if isinstance(value, ast.Call)}
    used = {node.id for node in nodes if isinstance(node, ast.Name) and node not in dropped}
    for node in body:
        if not isinstance(node, _DEFINITIONS) or node.name in used:
            continue
        if isinstance(node, ast.ClassDef):
            if _test_methods(node, body) and not _is_test_case(node, body):
                raise ValueError(f"{node.name} has tests, and there is no pytest to run them. Make it a TestCase")
        elif node.name == "check" or node.name.startswith("test"):
            if isinstance(node, ast.AsyncFunctionDef):
                raise ValueError(f"the test {node.name} is async, and nothing runs it. Call it with asyncio.run")
            if _returns_a_verdict(node):
                raise ValueError(f"the test {node.name} returns its result, which nothing reads. Use `assert`")


def _returns_a_verdict(node: ast.AST) -> bool:
    """Whether a function may return something other than None or a constant such as True or "ok"."""
    if isinstance(node, ast.Return):
        value = node.value or ast.Constant(None)
        return not (isinstance(value, ast.Constant) and (value.value is None or value.value))
    return any(_returns_a_verdict(inner) for inner in ast.iter_child_nodes(node) if not isinstance(inner, _DEFINITIONS))


def _is_test(statement: ast.stmt) -> bool:
    """Whether it asserts something when it is run. HumanEval's `assert True` does not."""
    asserts = (node for node in ast.walk(statement) if isinstance(node, ast.Assert))
    is_always_true = (isinstance(node.test, ast.Constant) and node.test.value for node in asserts)
    return not isinstance(statement, _DEFINITIONS) and not all(is_always_true)


def _standing_alone(statement: ast.stmt) -> list[ast.stmt]:
    """What is left of a statement where there is no test runner to start, and no answer's module to import."""
    if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
        return [inner for inner in statement.body if "test.main(" not in ast.unparse(inner)]
    if isinstance(statement, ast.Expr) and ast.unparse(statement).startswith("unittest.main("):
        return []
    if isinstance(statement, ast.ImportFrom) and statement.module in _ANSWER_MODULES:
        return parse("\n".join(f"{name.asname} = {name.name}" for name in statement.names if name.asname)).body
    return [statement]


def _entry_of(entry_point: str, body: list[ast.stmt], free: set[str]) -> str:
    """The name that is under test. It is a builtin's, such as `sum`, only if the tests call nothing else."""
    if entry_point:
        return next(node.id for node in ast.walk(parse(entry_point)) if isinstance(node, ast.Name))
    tested = [node.test for node in _walk(body) if isinstance(node, ast.Assert)]
    calls = [node for node in _walk([*tested, *body]) if isinstance(node, ast.Call)]
    passed = [argument for call in calls if ast.unparse(call.func) == "check" for argument in call.args]
    called = [node.id for node in (*passed, *(call.func for call in calls)) if isinstance(node, ast.Name)]
    called = [name for name in called if name in free]
    if not called:
        raise ValueError("the task's tests call no function that an answer could define")
    return next((name for name in called if not hasattr(builtins, name)), called[0])


def _free_names(body: list[ast.stmt]) -> set[str]:
    """The names that are used and bound nowhere."""
    used = {node.id for node in _walk(body) if isinstance(node, ast.Name)} - {CASE, "__file__"}
    for node in _walk(body):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            used.discard(node.id)
        elif isinstance(node, ast.arg):
            used.discard(node.arg)
        elif isinstance(node, ast.ExceptHandler):
            used.discard(node.name or "")
        elif isinstance(node, (*_DEFINITIONS, *_IMPORTS)):
            used -= _bound([node])
    return used


def _bound(statements: Sequence[ast.AST]) -> set[str]:
    """The names that these statements define, import or assign."""
    names = set()
    for node in statements:
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, _IMPORTS):
            names |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and _is_stored(each)}
    return names


def defines(tree: ast.Module, name: str) -> bool:
    return name in _bound(tree.body)


def _is_stored(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


def _dotted_names(body: list[ast.stmt]) -> set[str]:
    owners = (node.value for node in _walk(body) if isinstance(node, ast.Attribute))
    return {owner.id for owner in owners if isinstance(owner, ast.Name)}


def _walk(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield from ast.walk(node)
