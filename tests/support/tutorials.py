"""Run the commands of a tutorial in docs/, and save the files that it says to."""

import os
import re
import subprocess

from tiny import ROOT
from workspaces import ACTIVATED

_BLOCK = re.compile(r"(?:Save this as `(\S+)`[^`]*(?:`\w+`[^`]*)*)?```(\w+)\n(.*?)```", re.S)


def follow(name, folder, changes):
    """Start in a stand-in for the checkout, inside `folder`, and return what was printed."""
    (checkout := folder / "checkout").mkdir()
    (checkout / "examples").symlink_to(ROOT / "examples")
    steps = ["set -e"]
    for file, language, body in _BLOCK.findall((ROOT / "docs" / name).read_text()):
        steps += [body] if language == "sh" else [f"cat > {file} <<'END'\n{body}END"] if file else []
    script = "\n".join(steps)
    for old, new in changes.items():
        assert old in script
        script = script.replace(old, new)
    options = {"cwd": checkout, "env": os.environ | ACTIVATED, "capture_output": True, "text": True}
    result = subprocess.run(["bash", "-c", script], **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
