"""The eight stages of a control pipeline. The average and the plateau check are those of any pipeline."""

from dataclasses import replace

from verigrad.control import collecting, evaluation, training
from verigrad.text.stages import TEXT_STAGES

CONTROL_STAGES = replace(
    TEXT_STAGES,
    generate_tasks=collecting.generate_tasks,
    roll_out=collecting.roll_out,
    verify=collecting.verify,
    filter_groups=collecting.filter_groups,
    train=training.train,
    evaluate=evaluation.evaluate,
)
