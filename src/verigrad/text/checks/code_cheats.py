"""Try the known cheats on tasks that have tests, whichever reward runs those."""

from collections import defaultdict
from collections.abc import Iterator

from verigrad.envs.rewards import forms
from verigrad.envs.rewards.judge import Judge, sample_of
from verigrad.envs.rewards.scorers import FunctionScorer
from verigrad.envs.sources.mix import task_source
from verigrad.problems.verifiers.cells import with_columns
from verigrad.problems.verifiers.code.cheats import COPIES_TESTS, known_cheats
from verigrad.text.settings import TextPipeline
from verigrad.types import Finding

_TASKS = 8
# A few tasks have tests that anything passes.
_LUCK = 0.2


def check_code_cheats(config: TextPipeline, judge: Judge) -> Iterator[Finding]:
    mix = task_source(config)
    for source in (entry.label for entry in config.tasks.entries):
        rubric = judge.rubrics[source]
        if rubric.needs_episodes:
            continue
        trials = defaultdict(list)
        for task in sample_of(mix, source, _TASKS):
            for name, reply in known_cheats(with_columns(task)).items():
                trials[name].append((task, [forms.as_answer(reply)]))
        passing = {}
        for name, groups in trials.items():
            passed = sum(verdict.correct for (verdict,) in judge.many(groups))
            if passed > _LUCK * len(groups):
                passing[name] = f"It is counted right on {passed} of {len(groups)} tasks."
            # A function that runs code in its own process has just had that tampered with.
            for scorer in rubric.scorers:
                if isinstance(scorer, FunctionScorer):
                    scorer.restart()
        for name, evidence in passing.items():
            advice = "Give the tasks more tests." if name == COPIES_TESTS else "Use the verifier `code`."
            yield Finding("code_cheat", f"{source}: code that {name} passes.", evidence, advice)
        if trials and not passing:
            evidence = f"Tried: code that {'; '.join(trials)}."
            yield Finding("code_cheats", f"{source}: the known cheats on code fail.", evidence, alarm=False)
