"""What a run tells a tracker's process, and what that asks of a client."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

TITLES = {"mlflow": "MLflow", "tensorboard": "TensorBoard", "wandb": "Weights & Biases"}


class TrackedRun(NamedTuple):
    """A run, as one tracker is to have it."""

    tracker: str
    # The same after a resume.
    id: str
    name: str
    project: str | None
    # MLflow's tracking URI, or the folder of another's files.
    place: str
    # By dotted key.
    settings: dict[str, Any]


class Step(NamedTuple):
    """The figures of one round."""

    round: int
    # When the round was stored, in seconds since 1970.
    time: float
    figures: dict[str, float]


class Closing(NamedTuple):
    # As in summary.json. A run that is left "running" goes on in DVC's next stage.
    status: Literal["running", "completed", "failed", "interrupted"]
    # A completed run's scores on the hold-out, at its last round.
    scores: Step | None


class Client(Protocol):
    """Made from a `TrackedRun`. It is given every step from the first, and skips those that the tracker has.

    So it is the tracker that knows how far a run was logged, which no kill can put out of step.
    """

    def log(self, steps: Sequence[Step]) -> None: ...

    def close(self, closing: Closing) -> None: ...
