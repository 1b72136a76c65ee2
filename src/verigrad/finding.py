"""What `verigrad check` and a run's diagnosis have to say."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    kind: str
    headline: str
    evidence: str
    advice: str = ""
    alarm: bool = True
