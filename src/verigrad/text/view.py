"""A text run as rows and sentences."""

from verigrad.report.view import View
from verigrad.text.settings import TextPipeline


class TextView(View[TextPipeline]):
    pass
