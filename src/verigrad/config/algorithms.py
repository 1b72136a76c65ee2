"""The `algorithm` section. Its name chooses which other keys it has."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from verigrad.config.robustness import OptionalRobustness
from verigrad.config.values import (
    Count,
    CountOrZero,
    Fraction,
    Integer,
    NotNegative,
    Number,
    Positive,
    Section,
    Text,
    holding,
)
from verigrad.types import AggregationMode

_MOST_IN_A_GROUP = 4096


class _Algorithm(Section):
    group_size: Annotated[Integer, Field(ge=2, le=_MOST_IN_A_GROUP)] = 16

    @property
    def is_given_answers(self) -> bool:
        """Whether it trains on answers that it is given, in place of ones that it samples."""
        return False

    @property
    def draws(self) -> int:
        """How often a round may draw tasks to fill its batch."""
        return 1


class PolicyGradient(_Algorithm):
    eps_low: Fraction = 0.2
    eps_high: NotNegative = 0.2
    dual_clip: Annotated[Number, Field(gt=1)] | None = None
    aggregation: AggregationMode = "sequence_mean"
    beta: NotNegative = 0.01
    entropy_coef: NotNegative = 0.0
    overlong_filtering: bool = False
    overlong_punishment: bool = False
    overlong_cache: CountOrZero | None = None


class GroupRelative(PolicyGradient):
    divide_by_std: bool = True
    dynamic_sampling: bool = False
    max_draws: Count = 10

    @property
    def draws(self) -> int:
        return self.max_draws if self.dynamic_sampling else 1


class Grpo(GroupRelative):
    name: Literal["grpo"] = "grpo"
    robustness: OptionalRobustness = None


class Dapo(GroupRelative):
    name: Literal["dapo"] = "dapo"
    eps_high: NotNegative = 0.28
    aggregation: AggregationMode = "token_mean"
    beta: NotNegative = 0.0
    dynamic_sampling: bool = True
    overlong_punishment: bool = True
    robustness: OptionalRobustness = None


class Reprompt(Section):
    threshold: Number | None = None
    exclude_self: bool = True
    remove_thinking: bool = True
    use_solution: bool = True
    use_feedback: bool = True
    feedback_only_without_solution: bool = True
    template: Annotated[str, AfterValidator(holding("{question}", optional=["{solution}", "{feedback}"]))] = (
        "{question}{solution}{feedback}\n\nAnswer the question correctly."
    )
    solution_template: Annotated[str, AfterValidator(holding("{text}"))] = "\n\nThis answer was right:\n{text}"
    feedback_template: Annotated[str, AfterValidator(holding("{text}", "{attempt}"))] = (
        "\n\nAn earlier answer got this feedback:\n{text}"
    )
    in_examples: bool = False
    max_tokens: Count = 10240

    @model_validator(mode="after")
    def _shows_something(self) -> Self:
        if not (self.use_solution or self.use_feedback):
            raise ValueError("use_solution and use_feedback are both off, so the teacher would learn nothing new")
        for part in ("solution", "feedback"):
            if getattr(self, f"use_{part}") and f"{{{part}}}" not in self.template:
                raise ValueError(f"the template should hold {{{part}}}, unless use_{part} is off")
        return self


class Sdpo(GroupRelative):
    name: Literal["sdpo"] = "sdpo"
    weight: Fraction = 1.0
    teacher: Literal["ema", "frozen", "trust_region"] = "ema"
    alpha: Fraction = 0.5
    top_k: Count | None = 100
    tail: bool = True
    sampled_token: bool = False
    is_clip: Positive | None = 2.0
    distill_aggregation: AggregationMode = "token_mean"
    reprompt: Reprompt = Reprompt()

    @model_validator(mode="after")
    def _has_a_gradient(self) -> Self:
        if self.sampled_token and self.alpha != 1:
            raise ValueError("sampled_token estimates KL(student || teacher), so it needs alpha: 1")
        if self.top_k == 1 and not self.tail:
            raise ValueError("with top_k: 1 and no tail, both sides give one token all of their probability")
        return self


class Ppo(PolicyGradient):
    name: Literal["ppo"] = "ppo"
    group_size: Annotated[Integer, Field(ge=1, le=_MOST_IN_A_GROUP)] = 16
    aggregation: AggregationMode = "token_mean"
    entropy_coef: NotNegative = 0.01
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 1.0
    value_clip: Positive | None = 0.5
    value_coef: NotNegative = 0.5
    robustness: OptionalRobustness = None


class _WithoutKlPenalty(_Algorithm):
    @model_validator(mode="before")
    @classmethod
    def _allow_it_to_be_off(cls, values: Any) -> Any:
        """So that a pipeline which has turned the penalty off can change its algorithm by the name alone."""
        if isinstance(values, dict) and values.get("beta") == 0:
            return {key: value for key, value in values.items() if key != "beta"}
        return values


class Dpo(_WithoutKlPenalty):
    name: Literal["dpo"] = "dpo"
    beta: Positive = 0.1
    pairs: Text | None = None

    @property
    def is_given_answers(self) -> bool:
        return self.pairs is not None


class Sft(_WithoutKlPenalty):
    name: Literal["sft"] = "sft"
    group_size: Annotated[Integer, Field(ge=1, le=_MOST_IN_A_GROUP)] = 16
    data: Literal["references", "rollouts"] = "references"
    run: Text | None = None

    @property
    def is_given_answers(self) -> bool:
        return True

    @model_validator(mode="after")
    def _a_run_is_for_its_rollouts(self) -> Self:
        if self.run and self.data != "rollouts":
            raise ValueError("run names whose rollouts to use, so it needs data: rollouts")
        return self


def _grpo_unless_named(value: Any) -> Any:
    return {"name": "grpo", **value} if isinstance(value, dict) else value


_Any = Grpo | Dapo | Sdpo | Ppo | Dpo | Sft
Algorithm = Annotated[_Any, Field(discriminator="name"), BeforeValidator(_grpo_unless_named)]
_BY_NAME = {kind.model_fields["name"].default: kind for kind in get_args(_Any)}


def inherited_by(name: object, settings: dict[str, Any]) -> dict[str, Any]:
    """Those of another algorithm's settings that mean the same in this one. A misspelt key stays, to be refused."""
    if (settings.get("name"), name) == ("sa-ppo", "ppo"):
        return {key: value for key, value in settings.items() if key != "robustness"}
    old, new = (_BY_NAME.get(str(each)) for each in (settings.get("name", "grpo"), name))
    if old is None or new is None or old is new:
        return settings
    dropped = old.model_fields.keys() - new.model_fields.keys() | ({"beta"} if Dpo in (old, new) else set())
    return {key: value for key, value in settings.items() if key not in dropped}
