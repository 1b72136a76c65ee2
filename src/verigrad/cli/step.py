"""`verigrad step`: the stages of dvc.yaml. After `plan`, they read the frozen plan and never pipelines.yaml's keys."""

from verigrad.cli.run import enter_workspace
from verigrad.loop.plan import Plan
from verigrad.store.run_folder import RunFolder


def run_step(step: str) -> None:
    workspace = enter_workspace()
    name, path = workspace.experiment()
    folder = RunFolder(path)
    plan = Plan.resolve(workspace.pipelines, name) if step == "plan" else Plan.read(folder)
    with folder.locked():
        if step == "plan":
            plan.write(folder)
        elif step == "tasks":
            from verigrad.loop.splits import write_splits

            write_splits(plan, folder)
        elif step == "report":
            from verigrad.report.closing import print_closing_table
            from verigrad.report.page import write_report

            write_report(folder)
            print_closing_table(folder)
        else:
            from verigrad.loop.job import Job
            from verigrad.stages import Stages

            job = Job(plan, folder, Stages())
            {"baseline": job.baseline, "train": job.train, "evaluate": job.evaluate}[step]()
