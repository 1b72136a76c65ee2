"""The task families as a Gymnasium environment."""

import warnings

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from verigrad.problems import FAMILIES

ENVIRONMENT = "verigrad.environment:verigrad/Logic-v0"


@pytest.mark.parametrize("options", [{}, {"steps": True, "levels": [5]}, {"families": list(FAMILIES)}])
def test_the_environment_passes_check_env(options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gymnasium.make(ENVIRONMENT, **options).unwrapped)


def test_the_environment_rewards_and_explains():
    environment = gymnasium.make(ENVIRONMENT, families="propositional", levels=[1])
    question, _ = environment.reset(seed=3)
    _, reward, ended, cut, info = environment.step(question)
    assert (reward, ended, cut, info["correct"]) == (-1, True, False, False)
    assert environment.reset(seed=3)[0] == question
    _, reward, _, _, info = environment.step(info["answer"])
    assert (reward, "holds in every case" in info["explanation"]) == (1, True)
    assert len({environment.reset()[0] for _ in range(20)}) == 20
