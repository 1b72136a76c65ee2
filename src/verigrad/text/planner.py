"""What each step of a text run depends on."""

from verigrad.loop.planner import Planner
from verigrad.text.settings import TextPipeline


class TextPlanner(Planner[TextPipeline]):
    pass
