"""Loading a function or a class from a file of the user's."""

import importlib
import sys
from pathlib import Path

import pytest

from verigrad.util.errors import InputError
from verigrad.util.user_code import load_class, load_function

AT_THE_TOP = "import {0}\ndef name():\n    return {0}.NAME\n"
WHEN_CALLED = "def name():\n    import {0}\n    return {0}.NAME\n"


@pytest.mark.parametrize("code", [AT_THE_TOP, WHEN_CALLED], ids=["at the top", "when called"])
@pytest.mark.parametrize("module", ["beside", "inner.beside"])
def test_each_file_imports_the_modules_beside_it_as_they_now_are(tmp_path, monkeypatch, code, module):
    monkeypatch.chdir(tmp_path)

    def load(folder, name):
        helper = Path(folder, *module.split(".")).with_suffix(".py")
        helper.parent.mkdir(parents=True, exist_ok=True)
        helper.write_text(f"NAME = {name!r}")
        Path(folder, "g.py").write_text(code.format(module))
        return load_function(f"{folder}/g.py:name")

    first, second = load("g1", "one"), load("g2", "two")
    assert [first(), second(), first()] == ["one", "two", "one"]
    assert load("g1", "six")() == "six"


LATE = """import importlib
class Thing:
    def neighbours(self):
        import late_wanted
        return late_wanted.NAME, importlib.import_module("late_" + "computed").NAME
def make():
    import late_unrelated_user
    return Thing()
"""


def test_only_the_neighbours_that_it_imports_hide_an_installed_module(tmp_path, monkeypatch):
    modules = {
        "installed": ["late_wanted", "late_unrelated"],
        "own": ["late_wanted", "late_unrelated", "late_computed"],
    }
    for folder, names in modules.items():
        (tmp_path / folder).mkdir()
        for name in names:
            (tmp_path / folder / f"{name}.py").write_text(f"NAME = {folder!r}")
    (tmp_path / "installed" / "late_unrelated_user.py").write_text("from late_unrelated import NAME")
    (tmp_path / "own" / "late.py").write_text(LATE)
    monkeypatch.syspath_prepend(tmp_path / "installed")
    # As with an environment, what the function returns imports after the function is over.
    assert load_function(f"{tmp_path}/own/late.py:make")().neighbours() == ("own", "own")
    assert importlib.import_module("late_unrelated_user").NAME == "installed"


MODEL = """from __future__ import annotations
from pydantic import BaseModel
class Outer(BaseModel):
    inner: Inner
class Inner(BaseModel):
    size: int = {}
def function(): ...
"""


def test_a_class_is_loaded_once_for_as_long_as_its_file_is_unchanged(tmp_path):
    file = tmp_path / "own.py"
    file.write_text(MODEL.format(1))
    outer = load_class(f"{file}:Outer")
    load_function(f"{file}:function")
    assert load_class(f"{file}:Outer") is outer is sys.modules[outer.__module__].Outer
    assert outer(inner={}).inner == load_class(f"{file}:Inner")(size=1)
    file.write_text(MODEL.format(2))
    assert load_class(f"{file}:Outer")(inner={}).inner.size == 2


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("class Mine: ...\n1 / 0", "own.py:2: ZeroDivisionError"),
        ("class Mine", "own.py:1: is not valid Python"),
        ("def Mine(): ...\nclass Mines: ...", "own.py: has no class 'Mine'. .*Mines"),
    ],
)
def test_a_class_that_does_not_load_is_refused_every_time(tmp_path, code, message):
    (tmp_path / "own.py").write_text(code)
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            load_class(f"{tmp_path}/own.py:Mine")
