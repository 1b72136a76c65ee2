"""The eight stages of a language model's round."""

from verigrad.loop.plateau import check_plateau
from verigrad.loop.stages import Stages
from verigrad.text.ema import update_ema
from verigrad.text.evaluate import evaluate
from verigrad.text.filtering import filter_groups
from verigrad.text.generation import generate_tasks
from verigrad.text.rollout import roll_out
from verigrad.text.training import train
from verigrad.text.verification import verify

TEXT_STAGES = Stages(generate_tasks, roll_out, verify, filter_groups, train, update_ema, evaluate, check_plateau)
