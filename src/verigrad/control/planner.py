"""What each step of a control run depends on."""

from verigrad.control.settings import ControlPipeline
from verigrad.loop.planner import Planner


class ControlPlanner(Planner[ControlPipeline]):
    pass
