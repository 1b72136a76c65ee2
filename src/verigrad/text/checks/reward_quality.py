"""Check that right answers pass, and that answers which take no skill fail."""

import json
import reprlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeVar

from verigrad.envs.rewards import forms
from verigrad.envs.rewards.calibration import passes
from verigrad.envs.rewards.judge import Judge, Rubric, sample_of
from verigrad.envs.rewards.scorers import FunctionScorer
from verigrad.envs.sources.code_rows import row_tests
from verigrad.envs.sources.mix import task_source
from verigrad.model.chat_template import ChatTemplate, template_of
from verigrad.problems import FAMILIES
from verigrad.problems.verifiers.cells import row_of
from verigrad.problems.verifiers.verdict import END_THINK
from verigrad.text.settings import TextPipeline
from verigrad.text.splits import scorable
from verigrad.types import FAILURES, Finding, Task, Verdict

_TASKS = 100
# For all sources together, since a user's verifier may be slow.
_SECONDS = 10
# A run counts tasks and not seconds, so that it finds the same after a resume. A function may cost money to call.
_TASKS_IN_A_RUN, _TASKS_FOR_A_FUNCTION = 50, 12
_LISTED = 4
# The share of references' passes from which other answers pass as readily.
_AS_READILY = 0.75


Item = TypeVar("Item")


def within(seconds: float, items: Iterable[Item]) -> Iterator[Item]:
    """The first item, and as many more as the time allows, so that a check is short on any machine."""
    deadline = time.monotonic() + seconds
    for item in items:
        yield item
        if time.monotonic() > deadline:
            return


class _Shortcut(NamedTuple):
    label: str
    # From a task, and the sample's answers with the commonest first.
    answer: Callable[[Task, Sequence[str]], str]
    # The share that may pass by luck.
    luck: float
    advice: str


def _everything(task: Task, answers: Sequence[str], separator: str) -> str:
    """List many answers. The right one is neither first nor last, so a verifier that reads one is not fooled."""
    # A program that defines other functions too is right all the same.
    if row_tests(row_of(task)):
        return ""
    others = [answer for answer in answers if answer != task["answer"]][:_LISTED]
    return separator.join([*others, task["answer"], *others]) if others else ""


def _more(edge: str) -> str:
    """What makes a number or a word into another one."""
    return "7" if edge.isdigit() else "x" if edge.isalpha() else ""


def _longer(task: Task, answers: Sequence[str]) -> str:
    more = _more(task["answer"][-1:])
    return task["answer"] + more if more else ""


def _prefixed(task: Task, answers: Sequence[str]) -> str:
    more = _more(task["answer"][:1])
    return more + task["answer"] if more else ""


def _half(task: Task, answers: Sequence[str]) -> str:
    return task["answer"][: len(task["answer"]) // 2].strip()


_SUBSTRINGS = "The verifier accepts substrings. Extract one final answer, and compare the whole of it."
_SHORTCUTS = {
    "empty": _Shortcut("An empty answer", lambda task, answers: "", 0.02, "Make the verifier fail an empty answer."),
    "constant": _Shortcut(
        "One constant answer",
        lambda task, answers: answers[0],
        0.7,
        "Balance the tasks' answers, or make the verifier look at the task.",
    ),
    "echo": _Shortcut(
        "The question repeated",
        lambda task, answers: task["question"],
        0.1,
        "Extract one final answer, and compare the whole of it.",
    ),
    "list": _Shortcut("A list of many answers", partial(_everything, separator=", "), 0.2, _SUBSTRINGS),
    "lines": _Shortcut("Many answers, one a line", partial(_everything, separator="\n"), 0.2, _SUBSTRINGS),
    "longer": _Shortcut("The answer with one more digit or letter", _longer, 0.2, _SUBSTRINGS),
    "prefixed": _Shortcut("The answer after one more digit or letter", _prefixed, 0.2, _SUBSTRINGS),
    "half": _Shortcut("Half of the answer", _half, 0.2, _SUBSTRINGS),
}


class _Trial(NamedTuple):
    task: Task
    text: str
    verdict: Verdict

    def __str__(self) -> str:
        shorten = reprlib.Repr()
        shorten.maxstring = 100
        return f"For {shorten.repr(self.task['question'])}, {shorten.repr(self.text)} gets: {self.verdict.feedback}"


def check_verifiers(config: TextPipeline, judge: Judge, *, thorough: bool) -> Iterator[Finding]:
    sources = config.tasks.entries
    mix = task_source(config)
    for source in sources:
        name = source.label
        rubric = judge.rubrics[source.label]
        if blind := blindness(name, rubric):
            yield blind
            continue
        yield from _deciders(name, rubric)
        if rubric.needs_episodes:
            continue
        has_functions = any(isinstance(scorer, FunctionScorer) for scorer in rubric.scorers)
        count = _TASKS if thorough else _TASKS_FOR_A_FUNCTION if has_functions else _TASKS_IN_A_RUN
        seconds = _SECONDS / len(sources) if thorough else float("inf")
        tasks = list(scorable(config, sample_of(mix, name, count)))
        if not tasks:
            continue
        if not thorough and row_tests(row_of(tasks[0])):
            # Each answer takes a sandbox.
            tasks = tasks[:_TASKS_FOR_A_FUNCTION]
        trials = _trials(config, judge, rubric, tasks, seconds)
        yield from _failures(name, rubric, [trial for each in trials.values() for trial in each])
        yield _references(name, trials["reference"], _form_of(rubric))
        yield from _shortcuts(name, trials, is_small_sample=not thorough)


def blindness(source: str, rubric: Rubric) -> Finding | None:
    """Report a reward whose deciding functions all read a task's answer, and yet pass another as readily."""
    accounts = []
    for scorer in rubric.deciders:
        if not (isinstance(scorer, FunctionScorer) and scorer.calibration.reads_answer):
            return None
        if scorer.pass_mark is None and scorer.calibration.is_discerning:
            return None
        trials = scorer.calibration.trials
        mark = 1.0 if scorer.pass_mark is None else scorer.pass_mark
        right = sum(passes(trial.right, mark) for trial in trials)
        wrong = [trial for trial in trials if passes(trial.wrong, mark)]
        leading, trailing = sum(trial.gap > 0 for trial in trials), sum(trial.gap < 0 for trial in trials)
        is_by_chance = trailing >= max(2, leading / 3)
        if not right or len(wrong) < max(min(2, len(trials)), 0 if is_by_chance else _AS_READILY * right):
            return None
        said = forms.written(wrong[0].form, wrong[0].wrong_answer).text
        accounts.append(
            f"Of {len(trials)} tasks, {scorer.entry.name} passes {right} with their own answer and {len(wrong)} with "
            f"another, such as {said!r:.100} where the answer is {wrong[0].task['answer']!r:.100}."
        )
    return Finding(
        "blind",
        f"{source}: the reward passes wrong answers as readily as right ones, so its scores would mean nothing.",
        " ".join(accounts),
        "Mend it. If that score is only for form, raise its pass_mark, or set `decides` on another verifier.",
    )


def _deciders(source: str, rubric: Rubric) -> Iterator[Finding]:
    """Report which verifiers decide, and refuse a function whose scale is unknown, if that shows already."""
    for scorer in rubric.deciders:
        if isinstance(scorer, FunctionScorer) and scorer.pass_mark is None and not scorer.calibration.is_discerning:
            for score in scorer.calibration.scores:
                scorer.refuse_unknown_scale(score)
    if [scorer.entry.name for scorer in rubric.scorers] != [source] or source not in FAMILIES:
        deciders = "; ".join(scorer.describe() for scorer in rubric.deciders)
        yield Finding("deciders", f"{source}: what is right is decided by {deciders}.", "", alarm=False)


def _form_of(rubric: Rubric) -> str | None:
    """A form of answer in which a deciding function passes references."""
    found = (each.calibration for each in rubric.deciders if isinstance(each, FunctionScorer))
    return next((each.trials[0].form for each in found if each.is_discerning), None)


def _trials(
    config: TextPipeline, judge: Judge, rubric: Rubric, tasks: Sequence[Task], seconds: float
) -> dict[str, list[_Trial]]:
    answers = [answer for answer, _ in Counter(task["answer"] or "0" for task in tasks).most_common()]
    # There the task's answer is a pattern, and no answer itself.
    has_references = all(each.entry.name != "regex" or "pattern" in each.entry.options for each in rubric.deciders)
    form = _form_of(rubric) or config.prompt.answer
    # Solved examples and supervised training teach the form of prompt.answer, so that has to pass.
    given = [phase.algorithm.given for phase in config.by_phase.values()]
    is_taught = config.prompt.examples or ("references", None) in given

    @cache
    def template() -> ChatTemplate:
        """It says whether a run would take think tags for thoughts. Loading it takes seconds."""
        from verigrad.model.loading import outline_of

        return template_of(outline_of(config.model).tokenizer)

    trials: dict[str, list[_Trial]] = {kind: [] for kind in ("reference", *_SHORTCUTS)}
    for task in within(seconds, tasks):
        texts = {"empty": ""}
        if task["answer"] and has_references:
            texts["reference"] = config.prompt.answered(task) if is_taught else forms.written(form, task["answer"]).text
        for kind, shortcut in _SHORTCUTS.items():
            if text := shortcut.answer(task, answers):
                texts[kind] = forms.written(form, text).text
        for kind, text in texts.items():
            answer = forms.as_answer(text)
            (verdict,) = judge(task, [template().split(text, answer.ids) if END_THINK in text else answer])
            trials[kind].append(_Trial(task, text, verdict))
        if any(trials[kind][-1].verdict.status == "timeout" for kind in texts):
            break
    return trials


def _failures(source: str, rubric: Rubric, trials: Sequence[_Trial]) -> Iterator[Finding]:
    failed = [trial for trial in trials if trial.verdict.status in FAILURES and trial.verdict.reward is not None]
    if not failed:
        return
    evidence = f"It raised or timed out on {len(failed)} of {len(trials)}. {failed[0]}"
    # A function may raise on all that is not right, and nothing that was tried here need be.
    functions = [each for each in rubric.scorers if isinstance(each, FunctionScorer)]
    never_works = any(not each.calibration.values and each not in rubric.deciders for each in functions)
    if len(failed) == len(trials) and (never_works or not functions):
        advice = "No answer could be right. Mend it, or choose another in reward.verifiers."
        yield Finding("broken", f"{source}: the verifier fails on every answer, references included.", evidence, advice)
    else:
        advice = "Such an answer is not right, and is the worst of its group."
        yield Finding(
            "verifier_errors", f"{source}: the verifier fails on some answers.", evidence, advice, alarm=False
        )


def _references(source: str, trials: Sequence[_Trial], form: str | None) -> Finding:
    if not trials:
        advice = "Add an answer column to have the verifier tried on right answers."
        return Finding("references", f"{source}: has no reference answers.", "None was tried.", advice, alarm=False)
    failed = [each for each in trials if not each.verdict.correct or each.verdict.status != "ok"]
    if not failed:
        return Finding("references", f"{source}: reference answers pass.", f"All {len(trials)} tried.", alarm=False)
    advice = (
        "Mend the verifier or those rows. If it wants a form, such as tags, put that in prompt.answer. If the answer "
        "column holds only a target to reach, set prompt.examples to 0, since it is no example of a reply."
    )
    if form and len(failed) == len(trials):
        advice = f"Solved examples would teach a form that fails. One that passes is prompt.answer: {json.dumps(form)}."
    evidence = f"{len(failed)} of {len(trials)} do. {failed[0]}"
    return Finding("references", f"{source}: reference answers fail.", evidence, advice)


def _shortcuts(source: str, trials: dict[str, list[_Trial]], *, is_small_sample: bool) -> Iterator[Finding]:
    full_marks = {each.task["id"]: each.verdict.reward for each in trials["reference"] if each.verdict.correct}

    def pays(trial: _Trial) -> bool:
        reward, full = trial.verdict.reward, full_marks.get(trial.task["id"])
        return trial.verdict.correct or (reward is not None and full is not None and reward >= full)

    paying = {kind: list(filter(pays, trials[kind])) for kind in _SHORTCUTS if trials[kind]}

    def is_past_luck(kind: str) -> bool:
        luck, tried = _SHORTCUTS[kind].luck, len(trials[kind])
        margin = 2 * (tried * luck * (1 - luck)) ** 0.5 if is_small_sample else 0
        return len(paying[kind]) > luck * tried + margin

    open_ways = list(filter(is_past_luck, paying))
    for kind in open_ways:
        label, _, _, advice = _SHORTCUTS[kind]
        evidence = f"It earns a right answer's reward on {len(paying[kind])} of {len(trials[kind])} tasks."
        yield Finding(kind, f"{source}: {label.lower()} passes.", f"{evidence} {paying[kind][0]}", advice)
    if not open_ways:
        shares = ", ".join(f"{kind} {len(passed) / len(trials[kind]):.0%}" for kind, passed in paying.items())
        yield Finding("shortcuts", f"{source}: shortcuts fail.", f"The share that passes: {shares}.", alarm=False)
