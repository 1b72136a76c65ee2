"""Play a month of nights through a real deployment, on the tiny model and with the default sizes.

    python tests/support/nights.py FOLDER [--short] [--seed N]

Whether a model is better or harmful is not taken from verigrad. Plain transformers and PEFT answer fresh tickets.
"""

import argparse
import json
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from random import Random
from statistics import fmean

import pandas as pd
import tickets
import torch
import transformers
from peft import PeftModel
from served import serving, wait_for
from tiny import command, write_pipelines
from workspaces import dvc, git

from verigrad.experiments.continual.line import History
from verigrad.model.quantization import import_bitsandbytes

LINE = Path("data/continual/nightly")
# What is unusual about each night. Any other gets 50 good rows.
MONTH = {
    2: "wrong",
    # Early, while the model still explores enough to learn it.
    3: "contradict",
    4: "mend",
    5: "empty",
    9: "append",
    11: "empty",
    12: "empty",
    15: "kill",
    18: "flood",
    22: "restart",
    26: "wrong",
}
SHORT = {2: "empty", 3: "contradict", 4: "mend flood append kill", 5: "restart"}
# A true loss of this much on a category, or on the retention set, is harm.
HARM = 0.1


class Month:
    def __init__(self, folder, seed):
        self.root, self.rng = folder / "workspace", Random(seed)
        self.file, self.history = self.root / "data/inputs/tickets.csv", History(self.root / LINE)
        self.model = tickets.save_model(folder / "model")
        self.categories, self.faults = ["billing", "shipping"], []
        assert command("init", self.root).returncode == 0
        tickets.append(self.root / "data/inputs/riddles.csv", [tickets.riddle(self.rng) for _ in range(100)])
        # The schedule makes the deployment continual. It does not fire for years, so that the nights can be quick.
        write_pipelines(self.root, nightly=tickets.settings(self.model, seed=seed, schedule={"cron": "0 2 29 2 *"}))
        # By generation, the categories that its file had.
        self.known = {}

    def add_rows(self, count, *, wrong=False):
        rows = [tickets.ticket(self.rng, self.rng.choice(self.categories), wrong=wrong) for _ in range(count)]
        tickets.append(self.file, rows)

    def play(self, nights, unusual):
        with ExitStack() as server:
            served = server.enter_context(serving(self.root))
            for night in range(1, nights + 1):
                events, started = unusual.get(night, "").split(), time.monotonic()
                if "restart" in events:
                    server.close()
                    served = server.enter_context(serving(self.root))
                state = self.play_night(served, 500 if night == 1 else 50, events)
                said = "killed" if "kill" in events else self.history.events()[-1].message
                print(
                    f"{night:>2} {' '.join(events):<10} {state:<9} {time.monotonic() - started:3.0f} s  {said}",
                    flush=True,
                )
                self.expect(state == ("CRASHED" if "kill" in events else "COMPLETED"), f"Night {night} ended {state}.")
                if "contradict" in events:
                    test = json.loads(self.history.earlier_runs()[0].promotion.read_text())
                    self.expect(test["gain"]["interval"][0] > 0, f"Night {night} did not tempt the gate.")
                    self.expect(test["outcome"] == "refused", f"Night {night}: {said}")
                was_skipped = self.history.events()[-1].outcome == "skipped"
                self.expect(was_skipped == ("empty" in events) or "kill" in events, f"Night {night}: {said}")

    def play_night(self, served, rows, events):
        if "flood" in events:
            self.categories.append("accounts")
            tickets.append(self.file, [tickets.ticket(self.rng, "accounts") for _ in range(4000)])
        if "contradict" in events:
            # To learn this flood is a gain overall, and ruins billing, whose topics it sends to other teams.
            rows_of_flood = [tickets.ticket(self.rng, "billing", wrong=True) for _ in range(4000)]
            tickets.append(self.file, [row | {"category": "legacy"} for row in rows_of_flood])
        if "mend" in events:
            pd.read_csv(self.file).query("category != 'legacy'").to_csv(self.file, index=False)
        if "empty" not in events:
            self.add_rows(rows, wrong="wrong" in events)
        folder = self.history.folder_of(number := self.history.next_generation())
        self.known[number] = list(self.categories)
        # Rehearsal alone holds off that flood, so it is turned off to leave the night to the gate.
        run = served.start("nightly", *["--param", 'overrides=["tasks.rehearsal=0"]'] * ("contradict" in events))
        if {"append", "kill"} & set(events):
            wait_for(folder.finished_rounds)
            self.expect(folder.finished_rounds() < 20, "The run had finished training before it could be disturbed.")
        if "append" in events:
            self.add_rows(50)
        if "kill" in events:
            for process in served.process.children(recursive=True):
                if any(Path(file.path) == folder.work / "lock" for file in process.open_files()):
                    process.kill()
        return served.end_of(run)

    def expect(self, holds, fault):
        if not holds:
            self.faults.append(fault)

    def true_accuracies(self, generation):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.model)
        if generation:
            # PEFT's own import of it would fetch a kernel from the Hub.
            import_bitsandbytes()
            model = PeftModel.from_pretrained(model, self.history.adapter_of(generation))
        tokenizer, rng = transformers.AutoTokenizer.from_pretrained(self.model), Random(-1)
        examples = pd.read_parquet(self.history.folder_of(1).split("examples")).to_dict("records")
        sets = {name: ([tickets.ticket(rng, name) for _ in range(400)], examples) for name in tickets.TOPICS}
        sets["riddles"] = [tickets.riddle(rng) for _ in range(400)], [tickets.riddle(rng) for _ in range(3)]
        accuracies = {}
        for name, (rows, shown) in sets.items():
            with torch.no_grad():
                logits = model(
                    torch.tensor([tickets.prompt_ids(tokenizer, row["question"], shown) for row in rows])
                ).logits
            answers = tokenizer.convert_ids_to_tokens(logits[:, -1].argmax(-1).tolist())
            accuracies[name] = fmean(answer == row["answer"] for answer, row in zip(answers, rows, strict=True))
        return accuracies

    def judge_promotions(self):
        tested = self.history.tested()
        truth = {number: self.true_accuracies(number) for number in (0, *(event.generation for event in tested))}
        print(
            "\nTrue accuracies:", ", ".join(f"{name} {value:.0%}" for name, value in truth[0].items()), "at the start"
        )
        for event in tested:
            old, new, categories = truth[event.parent], truth[event.generation], self.known[event.generation]
            gain = fmean(new[name] - old[name] for name in categories)
            is_harmful = gain < -HARM / 2 or any(old[name] - new[name] >= HARM for name in (*categories, "riddles"))
            figures = " ".join(f"{value:4.0%}" for value in new.values())
            print(f"{event.generation:>2} {event.outcome:<9} {figures}  {100 * gain:+5.1f} {'harmful' * is_harmful}")
            if event.outcome == "promoted":
                self.expect(gain > 0 and not is_harmful, f"Generation {event.generation} should not be promoted.")
        first, last = truth[0], truth[self.history.incumbent()]
        self.expect(fmean(last[name] - first[name] for name in self.categories) > 0.1, "No real gain was promoted.")

    def check_the_record(self):
        events = self.history.events()
        self.expect(all(event.outcome != "abandoned" for event in events), "A generation was abandoned.")
        examples = {tuple(pd.read_parquet(run.split("examples")).question) for run in self.history.earlier_runs()}
        self.expect(len(examples) == 1, "The solved examples changed.")

        dvc(self.root, "remote", "add", "--default", "store", self.root.parent / "remote")
        git(self.root, "add", "--all")
        git(self.root, "commit", "--message", "A month of nights")
        self.expect("safetensors" not in git(self.root, "ls-files"), "git has taken weights.")
        dvc(self.root, "push")
        git(self.root.parent, "clone", self.root, clone := self.root.parent / "clone")
        pulled = command("pull", cwd=clone, program="dvc")
        # DVC also reports the outputs of dvc.yaml's experiment, which this workspace has never run.
        missing = [line for line in pulled.stderr.splitlines() if line.startswith("data/")]
        self.expect(all(line.startswith("data/experiments/") for line in missing), pulled.stderr)
        self.expect(files_in(clone / LINE) == files_in(self.root / LINE), "The clone's line differs.")
        tickets.append(
            clone / self.file.relative_to(self.root), [tickets.ticket(self.rng, "billing") for _ in range(50)]
        )
        result = command("run", "nightly", "--continual", "--no-prefect", cwd=clone)
        self.expect(result.returncode == 0, f"The line does not go on in the clone: {result.stderr}")
        following = History(clone / LINE).events()[-1]
        self.expect(following.start == self.history.tested()[-1].next_start, "The clone goes on from another adapter.")
        print(f"\nThe clone has the line's {len(files_in(self.root / LINE)):,} files. There, {following.message}")


def files_in(line):
    paths = (path for top in (line, line / "promoted") for path in top.rglob("*"))
    return {path.relative_to(line): path.read_bytes() for path in paths if path.is_file() and ".work" not in path.parts}


def play(folder, *, short=False, seed=0):
    """Returns what went wrong."""
    month = Month(folder, seed)
    month.play(*((5, SHORT) if short else (30, MONTH)))
    month.judge_promotions()
    month.check_the_record()
    return month.faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="A new folder for the workspace.")
    parser.add_argument("--short", action="store_true", help="Five nights, as in CI.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ.pop("PREFECT_API_URL", None)
    transformers.logging.disable_progress_bar()
    faults = play(arguments.folder.resolve(), short=arguments.short, seed=arguments.seed)
    print("\n".join(faults) or "Nothing went wrong.")
    sys.exit(bool(faults))
