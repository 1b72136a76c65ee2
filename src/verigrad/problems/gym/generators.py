"""Call a generator of reasoning-gym's, so that its entry depends on nothing but its options and a seed."""

import contextlib
import dataclasses
import decimal
import functools
import io
import json
import random
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any, get_type_hints

import numpy as np
from pydantic import TypeAdapter, ValidationError

from verigrad.problems.gym import PREFIX
from verigrad.util.errors import InputError, nearest, suggest

Entry = dict[str, Any]

_UNREPEATABLE = "its tasks depend on the order of Python's sets, so a run could not be repeated or resumed"
_RUNS_THE_ANSWER = "its scorer would run the model's answer as Python, outside the sandbox"
REFUSED = {
    **dict.fromkeys(
        ("codeio", "isomorphic_strings", "knight_swap", "polynomial_multiplication", "ransom_note", "word_ladder"),
        _UNREPEATABLE,
    ),
    **dict.fromkeys(("intermediate_integration", "simple_integration"), _RUNS_THE_ANSWER),
    "composite": "it only mixes other generators. List those as sources, each with its weight",
    "propositional_logic": "its scorer pays in full for copying a premise. The family `propositional` is like it",
}
# These draw as they are built. The others are built once, since some take half a second.
_BUILT_FOR_EACH_SEED = ("acre", "gsm_symbolic", "list_functions")
# verigrad decides these.
_NO_OPTIONS = ("seed", "size")


def registry() -> Mapping[str, tuple[Any, Any]]:
    """Each generator's class and the class of its options, by name."""
    try:
        from reasoning_gym.factory import DATASETS
    except ImportError as error:
        raise InputError(
            f"reasoning-gym cannot be imported ({error}). Install it with: pip install 'verigrad[reasoning-gym]'"
        ) from error
    return dict(DATASETS)


def installed_version() -> str:
    return version("reasoning-gym")


class Generator:
    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name, self.options = name, dict(options)
        known = registry()
        if name not in known:
            meant = nearest(name, known)
            raise InputError(f"{PREFIX}{name}: there is no such generator. Did you mean '{PREFIX}{meant}'?")
        if name in REFUSED:
            raise InputError(f"{PREFIX}{name}: cannot be used, since {REFUSED[name]}.")
        self._class, options_class = known[name]
        self._settings = self._validated(options_class)
        try:
            with _isolated(0):
                self._dataset = self._build(0)
        except Exception as error:
            raise InputError(
                f"{PREFIX}{name}: refuses its options: {str(error).rstrip('.') or repr(error)}."
            ) from error

    def _validated(self, options_class: Any) -> Any:
        defaults = {field.name: field.default for field in dataclasses.fields(options_class)}
        values = {}
        for option, value in self.options.items():
            if option in _NO_OPTIONS:
                raise InputError(f"{PREFIX}{self.name}: takes no option '{option}', since the pipeline decides that.")
            if option not in defaults:
                advice = suggest(option, defaults.keys() - {*_NO_OPTIONS})
                raise InputError(f"{PREFIX}{self.name}: has no option '{option}'. {advice}")
            # A few shares are declared as integers.
            kind = float if isinstance(defaults[option], float) else get_type_hints(options_class)[option]
            try:
                values[option] = TypeAdapter(kind).validate_python(value)
            except ValidationError as error:
                cause = error.errors()[0]["msg"].replace("Input should", "it should")
                raise InputError(f"{PREFIX}{self.name}: {option} is {value!r:.60}: {cause}.") from error
        return options_class(**values)

    def _build(self, seed: int) -> Any:
        return self._class(config=dataclasses.replace(self._settings, seed=seed, size=1))

    def entry(self, seed: int) -> Entry:
        """Always the first entry of a seed, since the second is the first of the next seed. `seed` has 32 bits."""
        with _isolated(seed):
            if self.name in _BUILT_FOR_EACH_SEED:
                return dict(self._build(seed)[0])
            self._dataset.seed = self._dataset.config.seed = seed
            return dict(self._dataset[0])

    def score(self, answer: str, entry: Entry) -> float:
        """Only for a scorer that is known not to run `answer`."""
        with _isolated(0):
            return float(self._dataset.score_answer(answer, entry))


def generator(name: str, options: Mapping[str, Any]) -> Generator:
    return _generator(name, json.dumps(options, sort_keys=True))


@functools.lru_cache(maxsize=128)
def _generator(name: str, options: str) -> Generator:
    return Generator(name, json.loads(options))


@contextlib.contextmanager
def _isolated(seed: int) -> Iterator[None]:
    """Some generators print, draw from the global random generators, or change the precision of decimals."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with contextlib.redirect_stdout(io.StringIO()), decimal.localcontext():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
