"""Do right answers pass, and do answers that take no skill fail?"""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from verigrad.checks.budget import within
from verigrad.finding import Finding
from verigrad.problems.source import Task, TaskSource
from verigrad.rewards.judge import verifiers_by_source
from verigrad.stages.runtime import Runtime
from verigrad.verifiers.verdict import Answer, Verdict

_TASKS = 100
# For all sources together, since a user's verifier may be slow.
_SECONDS = 10
_LISTED = 4


class _Shortcut(NamedTuple):
    label: str
    # From a task, and the sample's answers with the commonest first.
    answer: Callable[[Task, Sequence[str]], str]
    # The share that may pass by luck.
    luck: float
    advice: str


def _everything(task: Task, answers: Sequence[str], separator: str) -> str:
    """The right answer is neither first nor last, so a verifier that reads only one of them is not fooled."""
    others = [answer for answer in answers if answer != task["answer"]][:_LISTED]
    return separator.join([*others, task["answer"], *others]) if others else ""


def _more(edge: str) -> str:
    """What makes a number or a word into another one."""
    return "7" if edge.isdigit() else "x" if edge.isalpha() else ""


def _longer(task: Task, answers: Sequence[str]) -> str:
    return (more := _more(task["answer"][-1:])) and task["answer"] + more


def _prefixed(task: Task, answers: Sequence[str]) -> str:
    return (more := _more(task["answer"][:1])) and more + task["answer"]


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


def check_verifiers(runtime: Runtime) -> Iterator[Finding]:
    config, sources = runtime.config, runtime.source.sources
    for source in sources:
        drawn = TaskSource([source], config.tasks.levels).take("train", config.seed, _TASKS)
        tasks = list({task["id"]: task for task in drawn}.values())
        answers = [answer for answer, _ in Counter(task["answer"] or "0" for task in tasks).most_common()]
        first = verifiers_by_source(config)[source.name][0]
        # There the task's answer is a pattern, and no answer itself.
        has_references = first.name != "regex" or "pattern" in first.options
        trials: dict[str, list[_Trial]] = {kind: [] for kind in ("reference", *_SHORTCUTS)}
        for task in within(_SECONDS / len(sources), tasks):
            texts = {kind: shortcut.answer(task, answers) for kind, shortcut in _SHORTCUTS.items()}
            texts["reference"] = task["answer"] if has_references else ""
            for kind, text in texts.items():
                if text or kind == "empty":
                    # The task's own steps would give its answer away.
                    parts = task if kind == "reference" else {"answer": text, "reasoning_steps": "Let me see."}
                    trials[kind].append(_try(runtime, task, text and config.prompt.answered(parts)))
        yield from _failures(source.name, [trial for each in trials.values() for trial in each])
        yield _references(source.name, trials["reference"])
        yield from _shortcuts(source.name, trials)


def _try(runtime: Runtime, task: Task, text: str) -> _Trial:
    ids = runtime.policy.tokenizer(text, add_special_tokens=False)["input_ids"]
    return _Trial(task, text, runtime.judge(task, [Answer(text, ids)])[0])


def _failures(source: str, trials: Sequence[_Trial]) -> Iterator[Finding]:
    if failed := [trial for trial in trials if trial.verdict.reward is None]:
        yield Finding(
            "verifier_errors",
            f"{source}: the verifier fails on some answers.",
            f"It raised or timed out on {len(failed)} of {len(trials)}. {failed[0]}",
            "Such answers are left out of training, so they are never punished. Return a low score for them.",
        )


def _references(source: str, trials: Sequence[_Trial]) -> Finding:
    if not trials:
        advice = "Add an answer column to have the verifier tried on right answers."
        return Finding("references", f"{source}: has no reference answers.", "None was tried.", advice, alarm=False)
    if not (failed := [each for each in trials if not each.verdict.correct or each.verdict.status != "ok"]):
        return Finding("references", f"{source}: reference answers pass.", f"All {len(trials)} tried.", alarm=False)
    return Finding(
        "references",
        f"{source}: reference answers fail.",
        f"{len(failed)} of {len(trials)} do. {failed[0]}",
        "Mend the verifier or those rows. If it wants a form, such as tags, put that in prompt.answer. "
        "If it is a function whose top score is under 1, set its pass_mark.",
    )


def _shortcuts(source: str, trials: dict[str, list[_Trial]]) -> Iterator[Finding]:
    full_marks = {each.task["id"]: each.verdict.reward for each in trials["reference"] if each.verdict.correct}

    def pays(trial: _Trial) -> bool:
        reward, full = trial.verdict.reward, full_marks.get(trial.task["id"])
        return trial.verdict.correct or (reward is not None and full is not None and reward >= full)

    paying = {kind: list(filter(pays, trials[kind])) for kind in _SHORTCUTS if trials[kind]}
    open_ways = [kind for kind, passed in paying.items() if len(passed) > _SHORTCUTS[kind].luck * len(trials[kind])]
    for kind in open_ways:
        label, _, _, advice = _SHORTCUTS[kind]
        evidence = f"It earns a right answer's reward on {len(paying[kind])} of {len(trials[kind])} tasks."
        yield Finding(kind, f"{source}: {label.lower()} passes.", f"{evidence} {paying[kind][0]}", advice)
    if not open_ways:
        shares = ", ".join(f"{kind} {len(passed) / len(trials[kind]):.0%}" for kind, passed in paying.items())
        yield Finding("shortcuts", f"{source}: shortcuts fail.", f"The share that passes: {shares}.", alarm=False)
