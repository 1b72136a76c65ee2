"""The columns of a control pipeline's tables. docs/control.md says what each holds."""

import pyarrow as pa

_TEXT, _INT, _FLOAT, _SINGLE, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.float32(), pa.bool_()
_VECTOR = pa.list_(_SINGLE)
# A group is one copy of the environment, and a sample one of its steps in the round.
_STEP = {
    "round": _INT,
    "group": _INT,
    "sample": _INT,
    "observation": _VECTOR,
    "action": _VECTOR,
    "sampler_logprob": _SINGLE,
    "value": _SINGLE,
    "discounted_return": _FLOAT,
}
_EPISODE = {"reward": _FLOAT, "length": _INT, "terminated": _BOOL, "correct": _BOOL}
# A language model's `update` table has these too.
ROBUSTNESS = {
    "sa_ppo/kl_method": _TEXT,
    **{
        f"sa_ppo/{name}": _FLOAT
        for name in "current_epsilon robust_kl_coef pgd_steps adversarial_ratio kl_divergence robust_kl_penalty".split()
    },
}
_UPDATE = {
    "updates": _INT,
    "horizon": _INT,
    **dict.fromkeys(("loss", "kl", "clip_fraction", "entropy", "grad_norm", "learning_rate", "logprob_gap"), _FLOAT),
    **dict.fromkeys(("value_loss", "value_clip_fraction", "explained_variance"), _FLOAT),
    **ROBUSTNESS,
}

CONTROL_COLUMNS: dict[str, dict[str, pa.DataType]] = {
    "split": {"id": _TEXT, "seed": _INT},
    "tasks": {"round": _INT, "group": _INT, "seed": _INT},
    "rollouts": {
        **_STEP,
        "episode": _INT,
        "length": _INT,
        "reward": _FLOAT,
        "episode_return": _FLOAT,
        "terminated": _BOOL,
        "truncated": _BOOL,
        "next_value": _SINGLE,
    },
    "verdicts": {"round": _INT, "group": _INT, "episode": _INT, **_EPISODE},
    "batch": {**_STEP, "advantage": _SINGLE, "target": _SINGLE},
    "update": _UPDATE,
    "history": {"round": _INT, "validation_return": _FLOAT},
    "metrics": {
        **dict.fromkeys(("round", "samples", "budget_used", "episodes"), _INT),
        **dict.fromkeys(("mean_reward", "accuracy", "mean_length"), _FLOAT),
        **_UPDATE,
        **dict.fromkeys(("validation_return", "validation_worst_return", "eval/robustness"), _FLOAT),
        **dict.fromkeys(("validation_accuracy", "validation_range"), _FLOAT),
        "plateau": _BOOL,
    },
    "evaluation": {"round": _INT, "policy": _TEXT, "task_id": _TEXT, "attack": _TEXT, "radius": _FLOAT, **_EPISODE},
}
