"""Run the pipelines of examples/failures on the real model, and see that each gets the diagnosis it is named after."""

import argparse
import sys
import tempfile
from pathlib import Path

import verigrad
from verigrad.experiments.workspace import Workspace

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "failures"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=Workspace(EXAMPLES).pipelines.names)
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().names:
            findings = verigrad.run(name, out=Path(folder, name), workspace=EXAMPLES, prefect=False).summary[
                "diagnosis"
            ]
            for finding in findings:
                print(f"{name}: {finding['headline']} {finding['evidence']}", flush=True)
            false_alarm = name == "learning" and any(finding["alarm"] for finding in findings)
            if false_alarm or name not in [finding["kind"] for finding in findings]:
                missed.append(name)
    if missed:
        sys.exit(f"These did not get their diagnosis: {', '.join(missed)}")


if __name__ == "__main__":
    main()
