"""`verigrad step`: the stages of dvc.yaml. After `plan`, they read the frozen plan and never pipelines.yaml's keys."""

from contextlib import closing
from functools import partial

from verigrad.experiments.dvc_record import refuse_key_in_dvc_lock, watch_inputs
from verigrad.experiments.launch import write_reports
from verigrad.experiments.plans import read_plan, replace_plan, resolve_plan
from verigrad.experiments.torchrun import led_by_first_rank
from verigrad.experiments.workspace import Workspace
from verigrad.loop.plan import Plan
from verigrad.loop.resuming import write_splits
from verigrad.store.files import read_json
from verigrad.store.integrity import discard_damaged
from verigrad.store.run_folder import RunFolder
from verigrad.store.side_inputs import changed_inputs, pin_modules
from verigrad.util.errors import InputError, stopping_cleanly


def run_step(step: str) -> None:
    led_by_first_rank(partial(_run_step, Workspace.enter(), step))


def _run_step(workspace: Workspace, step: str) -> str:
    name, path = workspace.experiment()
    folder = RunFolder(path)
    plan = resolve_plan(workspace.pipelines, name) if step == "plan" else frozen_plan(folder)
    with stopping_cleanly(), folder.locked():
        if edited := pin_modules(workspace.flows_root(), ["tasks.stages"]):
            raise InputError(
                f"{min(edited)}: was edited, and `dvc repro` would run verigrad's own stages in its place. "
                f"Use `verigrad run {name}`, which records its run in DVC too, or undo the edit."
            )
        if step == "plan":
            refuse_key_in_dvc_lock(workspace)
            discard_damaged(folder)
            replace_plan(plan, folder)
            unwatched = watch_inputs(workspace, folder)
            if unwatched and (changed := unwatched.intersection(changed_inputs(folder))):
                raise InputError(
                    f"{min(changed)}: has changed since the stored results read it, and DVC does not watch it. "
                    "Put it back, or use `dvc repro --force --downstream tasks`."
                )
        elif step == "tasks":
            write_splits(plan, folder)
        elif step == "report":
            from verigrad.report.run_reports import print_closing_table

            write_reports(workspace, plan, folder)
            print_closing_table(folder, plan.kind.view)
        else:
            from verigrad.loop.job import Job
            from verigrad.model.loading import remove_adapter

            if step == "train" and not folder.training.exists():
                # They may be those of other settings, whose rounds can make them again.
                for adapter in folder.adapters.values():
                    remove_adapter(adapter)
            with closing(Job(plan, folder)) as job:
                {"baseline": job.baseline, "train": job.train, "evaluate": job.evaluate}[step]()
            watch_inputs(workspace, folder)
        # DVC is about to store whatever lies among the stage's outputs.
        folder.refuse_foreign_files()
    return str(path)


def frozen_plan(folder: RunFolder) -> Plan:
    """Refuses one that a change outside DVC's sight has put out of date."""
    plan, advice = read_plan(folder, trains=True), "Use `dvc repro --force`."
    if read_json(folder.plan("train")) != plan.concern("train"):
        raise InputError(
            f"{folder.config}: verigrad, a task family or a verifier has changed since this plan. {advice}"
        )
    try:
        plan.refuse_changed_inputs(folder)
    except InputError as error:
        raise InputError(f"{error} {advice}") from error
    return plan
