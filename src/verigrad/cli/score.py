"""`verigrad score`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from verigrad.errors import InputError, suggest
from verigrad.json_rows import json_rows
from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.text_file import decode_text, read_text
from verigrad.verifiers.verdict import Verifier, judge

MAX_BYTES = 512 * 2**20


def print_verdicts(file: Path, verifier_name: str | None) -> None:
    """The whole file is checked first, so a bad row gives no partial output."""
    if verifier_name is not None and verifier_name not in VERIFIERS:
        raise InputError(f"--verifier: there is no '{verifier_name}'. {suggest(verifier_name, VERIFIERS)}")
    if str(file) == "-":
        name = "standard input"
        text = decode_text(sys.stdin.buffer.read(MAX_BYTES + 1), name, MAX_BYTES)
    else:
        name, text = str(file), read_text(file, MAX_BYTES)
    rows = [(row, _verifier_for(row, verifier_name, f"{name}:{line}")) for line, row in json_rows(text, name)]
    if not rows:
        raise InputError(f"{name}: has no rows.")
    unscored = 0
    for row, verifier in rows:
        verdict = judge(verifier, row, str(row["completion"]))
        unscored += verdict.reward is None
        print(json.dumps(({"id": row["id"]} if "id" in row else {}) | asdict(verdict)))
    if unscored:
        print(f"Warning: {unscored} of {len(rows)} rows have no reward. Their feedback says why.", file=sys.stderr)


def _verifier_for(row: dict[str, Any], name: str | None, place: str) -> Verifier:
    if name is None:
        if row.get("category") is None:
            raise InputError(f"{place}: the row has no 'category'. Add one, or choose a verifier with --verifier.")
        name = str(row["category"]).strip().lower()
        if name not in VERIFIERS:
            raise InputError(f"{place}: no verifier is named '{name}'; use --verifier. {suggest(name, VERIFIERS)}")
    for key in ("completion", "question" if name in FAMILIES else "answer"):
        if key not in row:
            raise InputError(f"{place}: the row has no '{key}'. Its keys are: {', '.join(row)}.")
        if isinstance(row[key], bool) or not isinstance(row[key], str | int):
            raise InputError(f"{place}: '{key}' should be text, not {json.dumps(row[key])[:40]}.")
    return VERIFIERS[name]
