"""The runtime and the plain stages for either kind of pipeline."""

from verigrad.config.control import ControlPipeline
from verigrad.config.kinds import AnyPipeline
from verigrad.control.runtime import ControlRuntime
from verigrad.control.stages import CONTROL_STAGES
from verigrad.stages import Stages
from verigrad.stages.runtime import Runtime
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder

AnyRuntime = Runtime | ControlRuntime


def start_runtime(config: AnyPipeline, folder: RunFolder, *, is_guest: bool = False) -> AnyRuntime:
    if isinstance(config, ControlPipeline):
        return ControlRuntime(config, folder)
    return Runtime(config, read_table(folder.split("examples"), "split").to_pylist(), folder, is_guest=is_guest)


def plain_stages(config: AnyPipeline) -> Stages:
    return CONTROL_STAGES if isinstance(config, ControlPipeline) else Stages()
