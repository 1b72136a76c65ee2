"""Loading a function from a file of the user's."""

from pathlib import Path

import pytest

from verigrad.util.user_code import load_function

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
