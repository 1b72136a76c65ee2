"""Say in words how a finished run went, with the evidence and what to change."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import scipy

from verigrad.text.evaluation.episode_figures import describe_episodes, played
from verigrad.text.evaluation.scores import (
    Tally,
    accuracy,
    clear_direction,
    clear_losses,
    greedy_rows,
    is_well_formed,
    paired_gain,
    tallies_by,
)
from verigrad.types import Finding, Row
from verigrad.util.rows import mean_of

# Shares of groups, of answers and of the first round's entropy. docs/diagnosis.md gives the rules.
LITTLE_SIGNAL = 0.1
MASTERED = 0.9
COLLAPSED_ENTROPY = 0.25
MANY_CUT_OFF = 0.2
MANY_UNSCORED = 0.05
MANY_BAD_CALLS = MANY_OUT_OF_TURNS = 0.2
BAD_CALLS_ADVICE = "Read them with `verigrad inspect`. Make the tools' docstrings clearer, or add episodes.examples."
TURNS_ADVICE = "Raise episodes.max_turns, or show in episodes.examples how an episode ends."
# Of the calls an episode that the model made before training.
_FEW_CALLS_LEFT = 0.1
_ROWS_OF_A_LABEL = 5
_FORMAT_RISE, _CONTENT_RISE, _ENOUGH_WELL_FORMED = 0.15, 0.1, 20
# Stricter than 0.05: a peak is the highest of several noisy scores, and answers to one task are not independent.
_SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class Evidence:
    # Of the rounds that sampled their answers.
    metrics: Sequence[Row]
    # Answers, by round.
    validation: Mapping[int, Sequence[Row]]
    # Hold-out answers.
    before: Sequence[Row]
    after: Sequence[Row]
    # Whether each of the earliest well-formed training answers was right.
    first_well_formed: Sequence[bool]
    stop_reason: str
    # The rounds in a row without signal that stop a run.
    patience: int
    # Answers to the retention sets.
    retention_before: Sequence[Row] = ()
    retention_after: Sequence[Row] = ()
    # Whether the loss is near zero by its nature, in every phase that samples.
    advantages_cancel: bool = False
    # What was measured with the last policy, because the tasks were too hard.
    last_checks: Sequence[Finding] = ()
    # Of the hold-out, if it is all from files. The built-in families have their own measure of guessing.
    references: Sequence[str] = ()

    @property
    def late(self) -> Sequence[Row]:
        return late_rounds(self.metrics, self.stop_reason, self.patience)


def late_rounds(metrics: Sequence[Row], stop_reason: str, patience: int) -> Sequence[Row]:
    starved = stop_reason not in ("rounds", "samples", "plateau", "nothing_accepted")
    return metrics[-(patience if starved else max(1, len(metrics) // 4)) :]


def _lacks_signal(late: Sequence[Row], stop_reason: str) -> bool:
    has_other_cause = stop_reason in ("verifier_errors", "no_teacher")
    return bool(late) and _mean(late, "signal_share") < LITTLE_SIGNAL and not has_other_cause


def is_too_hard(late: Sequence[Row], stop_reason: str) -> bool:
    return _lacks_signal(late, stop_reason) and _mean(late, "accuracy") <= 1 - MASTERED


def diagnose(run: Evidence) -> list[Finding]:
    """Alarms come first."""
    gain = paired_gain(run.before, run.after)
    fall = list(_fall(run))
    # Tasks that a run has unlearned are not too hard for it.
    signal = [finding for finding in _signal(run, gain) if not (fall and finding.kind == "too_hard")]
    found = [*_failures(run), *_forgetting(run), *fall, *signal, *_cut_off(run), *_format_only(run, gain)]
    found += [*_no_better_than_guessing(run, gain), *_episodes(run)]
    alarms, notes = [each for each in found if each.alarm], [each for each in found if not each.alarm]
    return [*alarms, *_outcome(run, gain, {alarm.kind for alarm in alarms}), *notes, *_gradient(run, gain)]


def _mean(rounds: Sequence[Row], column: str) -> float:
    return mean_of(rounds, column) or 0.0


def _failures(run: Evidence) -> Iterator[Finding]:
    counts = ("samples", "verifier_errors", "verifier_timeouts")
    samples, failed, late = (sum(row[key] for row in run.metrics) for key in counts)
    if failed > MANY_UNSCORED * samples:
        yield Finding(
            "verifier_errors",
            "The verifier often failed.",
            f"Of {samples:,} training answers it raised on {failed - late:,} and timed out on {late:,}. "
            "They count as not right.",
            "`verigrad inspect RUN --verdict error --verdict timeout` shows why. If right answers are among them, "
            "mend the verifier or raise reward.timeout.",
            # Raising is how many rewards say that an answer is wrong, but a slow answer may well be right.
            alarm=late > MANY_UNSCORED * samples or run.stop_reason == "verifier_errors" or failed == samples,
        )


def _forgetting(run: Evidence) -> Iterator[Finding]:
    """A gain overall can hide the loss of a whole category."""
    categories = tallies_by("category", run.before, run.after)
    if len(categories) > 1 and (fallen := clear_losses(categories)):
        yield Finding(
            "category_fell",
            "The model got worse on a category." if len(fallen) == 1 else "The model got worse on some categories.",
            f"On the hold-out, {_account_of(fallen, categories)}.",
            "Train on more such tasks, or lower training.learning_rate. Check that no other rows contradict them.",
        )
    sets = tallies_by("source", run.retention_before, run.retention_after)
    if fallen := clear_losses(sets):
        yield Finding(
            "retention_fell",
            "The model has lost some of what it could do.",
            f"Of the retention sets, {_account_of(fallen, sets)}.",
            "Add tasks like those to tasks.sources, lower training.learning_rate, or raise the KL penalty if any.",
        )
    if empty := [name for name, each in sets.items() if not each.before]:
        yield Finding(
            "retention_empty",
            "A retention set cannot show a loss.",
            f"No answer was right before training on {', '.join(empty)}.",
            "Its tasks may need retention.prompt, retention.max_new_tokens or verifiers of their own.",
            alarm=False,
        )


def _account_of(names: Sequence[str], tallies: Mapping[str, Tally]) -> str:
    return "; ".join(f"{name} went from {tallies[name]}" for name in names)


def _signal(run: Evidence, gain: Row | None) -> Iterator[Finding]:
    signal, right, entropy = (_mean(run.late, column) for column in ("signal_share", "accuracy", "entropy"))
    if not _lacks_signal(run.late, run.stop_reason):
        return
    rounds = "the last round" if len(run.late) == 1 else f"the last {len(run.late)} rounds"
    evidence = (
        f"In {rounds}, {signal:.0%} of groups had both better and worse answers, and {right:.0%} of answers were "
        "right. A group whose rewards are all equal gives no gradient."
    )
    first_entropy = run.metrics[0]["entropy"]
    if right >= MASTERED:
        # A model that has learned its tasks has run out of signal for a good reason.
        if clear_direction(gain) <= 0:
            yield Finding("too_easy", "No signal: the tasks are too easy.", evidence, "Use harder tasks or levels.")
    elif entropy < COLLAPSED_ENTROPY * first_entropy:
        yield Finding(
            "entropy_collapsed",
            "Entropy collapsed: the model gives one answer every time, right or wrong.",
            f"It fell from {first_entropy:.2f} to {entropy:.2f} nats a token. {evidence}",
            "Lower training.learning_rate or raise sampler.temperature. With a policy-gradient loss, which pure SDPO "
            "lacks, algorithm.beta and algorithm.entropy_coef help too.",
        )
    elif is_too_hard(run.late, run.stop_reason):
        advice = "Use easier tasks, a curriculum, partial credit, more prompt.examples or a larger model."
        for check in run.last_checks:
            evidence, advice = f"{evidence} {check.headline} {check.evidence}", f"{advice} {check.advice}".strip()
        yield Finding("too_hard", "No signal: the tasks are too hard.", evidence, advice)
    else:
        advice = "Raise sampler.temperature or algorithm.group_size."
        yield Finding("no_signal", "No signal: each task is either too hard or too easy.", evidence, advice)


def lost_to_the_limit(answers: Sequence[Row]) -> float:
    """The share that is cut off and not right. None is lost if such answers are often right: they only run on."""
    marks = [row["correct"] for row in answers if row["stop_reason"] == "length"]
    return marks.count(False) / len(answers) if marks and fmean(marks) < 1 - MASTERED else 0.0


def limit_to_raise(answers: Sequence[Row]) -> str:
    """The setting that cut off most of those answers that were."""
    by_budget = [row.get("ending") == "out_of_tokens" for row in answers if row["stop_reason"] == "length"]
    return "episodes.max_tokens" if 2 * sum(by_budget) > len(by_budget) else "sampler.max_new_tokens"


def _cut_off(run: Evidence) -> Iterator[Finding]:
    if (lost := lost_to_the_limit(run.after)) >= MANY_CUT_OFF:
        yield Finding(
            "cut_off",
            "Answers are cut off.",
            f"{lost:.0%} of hold-out answers hit the length limit and were not right.",
            f"Raise {limit_to_raise(run.after)}, or ask for shorter answers.",
        )


def _episodes(run: Evidence) -> Iterator[Finding]:
    # The greedy ones, as in the report's table of episodes.
    episodes = [played(greedy_rows(answers)) for answers in (run.before, run.after)]
    if not all(episodes):
        return
    before, after = map(describe_episodes, episodes)
    failures, samples = (sum(row.get(key) or 0 for row in run.metrics) for key in ("environment_failures", "samples"))
    if failures:
        yield Finding(
            "environment_failures",
            "The environment sometimes failed.",
            f"It did not start, or crashed, in {failures:,} of {samples:,} training episodes.",
            "`verigrad inspect RUN --verdict error` shows why.",
            alarm=failures > MANY_UNSCORED * samples,
        )
    if after["bad_calls"] >= MANY_BAD_CALLS:
        evidence = f"{after['bad_calls']:.0%} of the trained model's calls on the hold-out got an error."
        yield Finding("bad_calls", "Many calls fail.", evidence, BAD_CALLS_ADVICE)
    if after["out_of_turns"] >= MANY_OUT_OF_TURNS:
        evidence = f"{after['out_of_turns']:.0%} of the trained model's hold-out episodes did."
        yield Finding("out_of_turns", "Episodes run out of turns.", evidence, TURNS_ADVICE)
    old, new = (sum(figures["calls_by_tool"].values()) for figures in (before, after))
    if new < _FEW_CALLS_LEFT * old:
        yield Finding(
            "tools_dropped",
            "The model has stopped using its tools.",
            f"Its sound calls on the hold-out fell from {old:.2f} to {new:.2f} an episode.",
            "A guess pays as well as a call. Use tasks that cannot be guessed, or lighten any penalty for length.",
        )


def _format_only(run: Evidence, gain: Row | None) -> Iterator[Finding]:
    old, new = ([row["correct"] for row in answers if is_well_formed(row)] for answers in (run.before, run.after))
    formed = len(old) / len(run.before), len(new) / len(run.after)
    if gain is None or formed[1] - formed[0] < _FORMAT_RISE:
        return
    # Where the model began with no form at all, its first readable answers show what it knew.
    knew = old if len(old) >= _ENOUGH_WELL_FORMED else run.first_well_formed
    if len(knew) >= _ENOUGH_WELL_FORMED:
        counts = [[marks.count(True), marks.count(False)] for marks in (new, knew)]
        is_clear = scipy.stats.fisher_exact(counts, alternative="greater").pvalue < _SIGNIFICANCE
        has_risen = is_clear and fmean(new) - fmean(knew) >= _CONTENT_RISE
        is_flat = not has_risen and gain["from_content"] < _CONTENT_RISE / 2
        content = f"the share of those that are right did not clearly rise ({fmean(knew):.0%}, then {fmean(new):.0%})"
    else:
        is_flat, content = clear_direction(gain) <= 0, "accuracy did not clearly rise"
    if is_flat:
        yield Finding(
            "format_only",
            "Only the format improved.",
            f"Well-formed hold-out answers rose from {formed[0]:.0%} to {formed[1]:.0%}, but {content}.",
            "Teach the format with prompt.examples, give a format reward less weight, or train for longer.",
        )


def _no_better_than_guessing(run: Evidence, gain: Row | None) -> Iterator[Finding]:
    """On labels, a model gains much by learning only which ones there are."""
    counts = Counter(filter(None, run.references))
    if not counts or gain is None or clear_direction(gain) <= 0:
        return
    (answer, count), final = counts.most_common(1)[0], accuracy(run.after)
    share = count / len(run.references)
    if count >= _ROWS_OF_A_LABEL and final["interval"][0] <= share:
        yield Finding(
            "guessing",
            "The model has gained, but is not clearly better than guessing.",
            f"It is right on {final['accuracy']:.0%} of the hold-out, and always answering {answer!r:.60} would "
            f"be right on {share:.0%}. It may have learned only which answers are common.",
            "Train for longer, try algorithm.name: sft, or use a larger model. More rows can show a smaller lead.",
        )


def _fall(run: Evidence) -> Iterator[Finding]:
    scores = {number: accuracy(answers)["accuracy"] or 0 for number, answers in run.validation.items()}
    peak, last = max(scores, key=lambda number: (scores[number], -number)), max(scores)
    if clear_direction(paired_gain(run.validation[peak], run.validation[last]), _SIGNIFICANCE) >= 0:
        return
    fall = f"Validation accuracy fell from {scores[peak]:.0%} after round {peak} to {scores[last]:.0%} after {last}."
    rewards = [row["mean_reward"] for row in run.metrics if row["round"] > peak and row["mean_reward"] is not None]
    trend = scipy.stats.linregress(range(len(rewards)), rewards) if len(set(rewards)) > 2 else None
    if trend and trend.slope > 0 and trend.pvalue < 0.05:
        third = max(1, len(rewards) // 3)
        yield Finding(
            "reward_up_validation_down",
            "The reward rose while validation fell.",
            f"{fall} Meanwhile the mean reward rose from {fmean(rewards[:third]):.2f} to "
            f"{fmean(rewards[-third:]):.2f}.",
            "The reward pays for something other than right answers, or the training tasks are being learned by "
            "heart. Read the last round with `verigrad inspect`, and run `verigrad check`.",
        )
    if peak:
        advice = "Use the adapter in best/. Next time lower training.learning_rate, or raise the KL penalty if any."
        yield Finding("peaked", "The run peaked and then fell.", fall, advice)


def _outcome(run: Evidence, gain: dict[str, Any] | None, alarms: set[str]) -> Iterator[Finding]:
    if gain is None:
        return
    low, high = (f"{100 * end:+.0f}" for end in gain["interval"])
    evidence = f"Hold-out accuracy changed by {100 * gain['difference']:+.1f} points ({low} to {high})."
    doubts = {"format_only", "guessing", "peaked", "category_fell", "retention_fell"}
    if clear_direction(gain) > 0 and not alarms & doubts:
        mastered = _mean(run.late, "accuracy") >= MASTERED
        advice = "It now gets nearly all training tasks right: use harder ones to go on." if mastered else ""
        yield Finding("learning", "The model is learning.", evidence, advice, alarm=False)
    elif clear_direction(gain) < 0 and not alarms - {"category_fell", "retention_fell"}:
        yield Finding("worse", "The model got worse.", evidence, "Lower training.learning_rate.")
    elif not alarms:
        advice = "Raise rounds or training.learning_rate. A larger evaluation.size can show a smaller gain."
        yield Finding("no_clear_change", "No clear change yet.", evidence, advice, alarm=False)


def _gradient(run: Evidence, gain: Row | None) -> Iterator[Finding]:
    """A loss of zero says nothing, since a group's advantages sum to zero whether or not they are all zero."""
    if taught := [row for row in run.metrics if row.get("teacher_coverage") is not None]:
        coverage, gap = _mean(taught, "teacher_coverage"), _mean(taught, "teacher_gap")
        yield Finding(
            "teacher",
            f"The teacher covered {coverage:.0%} of the answers.",
            f"Where it did, its log-probability of a token was {gap:.2f} from the student's, on average.",
            "" if clear_direction(gain) > 0 else "`verigrad check` measures whether the reprompt helps this model.",
            alarm=False,
        )
    signal = _mean(run.metrics, "signal_share")
    if signal and run.advantages_cancel:
        yield Finding(
            "gradient",
            "The rewards gave a real gradient.",
            f"{signal:.0%} of all groups had both better and worse answers, and the gradient's mean norm was "
            f"{_mean(run.metrics, 'grad_norm'):.2g}. A loss near zero is normal: a group's advantages sum to zero.",
            alarm=False,
        )
