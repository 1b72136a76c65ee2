"""The runtime and the plain stages for either kind of pipeline."""

from verigrad.config.schema import Pipeline
from verigrad.control.runtime import ControlRuntime
from verigrad.control.settings import ControlPipeline
from verigrad.control.stages import CONTROL_STAGES
from verigrad.loop.stages import Stages
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.text.runtime import Runtime
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES

AnyRuntime = Runtime | ControlRuntime


def start_runtime(config: Pipeline, folder: RunFolder, *, is_guest: bool = False) -> AnyRuntime:
    if isinstance(config, ControlPipeline):
        return ControlRuntime(config, folder)
    assert isinstance(config, TextPipeline)
    return Runtime(config, read_table(folder.split("examples"), "split").to_pylist(), folder, is_guest=is_guest)


def plain_stages(config: Pipeline) -> Stages:
    return CONTROL_STAGES if isinstance(config, ControlPipeline) else TEXT_STAGES
