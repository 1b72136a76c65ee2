"""The public data sets, which lie beside the checkout."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"


def data_file(name):
    path = SHARED / "data" / name
    if not SHARED.is_dir():
        pytest.skip("the public data sets are in ../shared, which is absent")
    if not path.is_file():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"../shared/data/{name} is missing")
    return path
