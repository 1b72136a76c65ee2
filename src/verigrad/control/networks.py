"""A control task's actor and critic, with the running statistics that they are scaled by."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from verigrad.control.simulation import Actions
from verigrad.model.pinning import MODEL_WEIGHTS
from verigrad.types import Weights
from verigrad.util.errors import InputError

# Normalised observations and rewards are kept within this.
LIMIT = 10.0
# Finite, since a gradient through minus infinity is not a number.
_IMPOSSIBLE = -1e9


class Moments(nn.Module):
    """The mean and variance of all that it has been shown. Until then they are 0 and 1."""

    count: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def add(self, values: torch.Tensor) -> None:
        variance, mean = torch.var_mean(values.double(), 0, correction=0)
        self.count += len(values)
        share, gap = len(values) / self.count, mean - self.mean
        self.variance.copy_((1 - share) * self.variance + share * variance + share * (1 - share) * gap**2)
        self.mean += share * gap

    @property
    def deviation(self) -> torch.Tensor:
        return (self.variance + 1e-8).sqrt()


class _Networks(nn.Module):
    def __init__(self, inputs: int, hidden: Sequence[int], actions: Actions, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        outputs = actions.size * max(actions.choices or [1])
        # A small last layer starts every action near the middle of its range.
        self.actor = _mlp([inputs, *hidden, outputs], 0.01, generator)
        self.critic = _mlp([inputs, *hidden, 1], 1.0, generator)
        if not actions.choices:
            self.log_std = nn.Parameter(torch.zeros(actions.size))
        self.observations, self.returns = Moments(inputs), Moments()


def _mlp(sizes: Sequence[int], last_gain: float, generator: torch.Generator) -> nn.Sequential:
    layers: list[nn.Module] = []
    for number, (inputs, outputs) in enumerate(itertools.pairwise(sizes), start=2):
        layer = nn.Linear(inputs, outputs)
        nn.init.orthogonal_(layer.weight, last_gain if number == len(sizes) else math.sqrt(2), generator)
        nn.init.zeros_(layer.bias)
        layers += [layer, nn.Tanh()]
    return nn.Sequential(*layers[:-1])


class ControlPolicy:
    """States are observations after `normalise`, and are [rows, values]. Actions are [rows, parts], as floats."""

    def __init__(self, inputs: int, hidden: Sequence[int], actions: Actions, seed: int, *, normalises: bool) -> None:
        with one_thread():
            self.model = _Networks(inputs, hidden, actions, seed)
        self.parameters = dict(self.model.named_parameters())
        self._size, self._normalises = actions.size, normalises
        # Parts with fewer choices than the widest have their other logits closed.
        self._closed: torch.Tensor | None = None
        if choices := actions.choices:
            self._closed = torch.tensor([[0.0] * count + [_IMPOSSIBLE] * (max(choices) - count) for count in choices])
        self.initial_weights = self.weights()

    def normalise(self, observations: np.ndarray | torch.Tensor) -> torch.Tensor:
        if not self._normalises:
            return torch.as_tensor(observations)
        moments = self.model.observations
        return ((torch.as_tensor(observations) - moments.mean) / moments.deviation).clamp(-LIMIT, LIMIT).float()

    def value(self, states: torch.Tensor) -> torch.Tensor:
        return self.model.critic(states)[:, 0]

    def distribution(self, states: torch.Tensor) -> Distribution:
        outputs = self._outputs(states)
        parts = (
            Normal(outputs, self.model.log_std.exp(), validate_args=False)
            if self._closed is None
            else Categorical(logits=outputs, validate_args=False)
        )
        return Independent(parts, 1, validate_args=False)

    def draw_noise(self, steps: int, seed: int) -> torch.Tensor:
        """For `act`. A step's chance is drawn beforehand, so a copy's actions do not depend on the other copies."""
        rng = np.random.default_rng(seed)
        if self._closed is None:
            return torch.from_numpy(rng.standard_normal((steps, self._size))).float()
        return torch.from_numpy(rng.gumbel(size=(steps, *self._closed.shape))).float()

    def act(self, states: torch.Tensor, noise: torch.Tensor | None = None) -> torch.Tensor:
        """A draw from the distribution, or without noise its likeliest action."""
        outputs = self._outputs(states)
        if self._closed is None:
            return outputs if noise is None else outputs + self.model.log_std.exp() * noise
        return (outputs if noise is None else outputs + noise).argmax(-1).float()

    def as_numpy(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """`act` on observations and noise, until the next update. For a few rows, torch is mostly overhead."""
        layers = [[each.detach().numpy() for each in layer.parameters()] for layer in list(self.model.actor)[::2]]
        mean, deviation = self.model.observations.mean.numpy(), self.model.observations.deviation.numpy()
        closed = None if self._closed is None else self._closed.numpy()
        spread = self.model.log_std.detach().exp().numpy() if closed is None else 1

        def act(values: np.ndarray, noise: np.ndarray) -> np.ndarray:
            if self._normalises:
                values = ((values - mean) / deviation).clip(-LIMIT, LIMIT).astype(np.float32)
            for number, (weight, bias) in enumerate(layers):
                values = (np.tanh(values) if number else values) @ weight.T + bias
            drawn = values.reshape(noise.shape) + spread * noise
            return drawn if closed is None else (drawn + closed).argmax(-1).astype(np.float32)

        return act

    def _outputs(self, states: torch.Tensor) -> torch.Tensor:
        outputs = self.model.actor(states)
        return outputs if self._closed is None else outputs.unflatten(-1, self._closed.shape) + self._closed

    def weights(self) -> Weights:
        """A copy, with the statistics: the networks mean nothing without them."""
        return {name: value.clone() for name, value in self.model.state_dict().items()}

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        own = self.weights()
        try:
            self.model.load_state_dict(weights)
            yield
        finally:
            self.model.load_state_dict(own)

    def save(self, folder: Path) -> None:
        (folder / MODEL_WEIGHTS).write_bytes(save(self.weights()))

    def read(self, folder: Path) -> Weights:
        try:
            stored = load_file(folder / MODEL_WEIGHTS)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{folder}: is not a readable policy ({error}).") from error
        shapes = [{name: value.shape for name, value in each.items()} for each in (stored, self.initial_weights)]
        if shapes[0] != shapes[1]:
            raise InputError(f"{folder}: has another shape than model.hidden and the environment give.")
        return stored


@contextmanager
def one_thread() -> Iterator[None]:
    """Networks this small are slower on several threads, and would round by their number."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
