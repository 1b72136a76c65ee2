"""SDPO's teacher: what it is told, which groups it teaches, and how it moves."""

import pytest
import torch
from pydantic import ValidationError
from scripted import follow, one_draw
from tiny import has_an_e, one_batch

from verigrad.algorithms.reprompt import Hints, Reprompt, hints_for, teacher_prompt, write_reprompt
from verigrad.problems.verifiers.verdict import right, wrong
from verigrad.store.parquet import read_whole_table
from verigrad.text.checks.answers import probe
from verigrad.text.checks.teacher import check_teacher
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Completion, Episode, Verdict

STAGES = TEXT_STAGES


def sdpo(**settings):
    return {"algorithm": {"name": "sdpo", **settings}}


def always_wrong(feedback):
    return lambda task, completion: wrong(feedback, completion)


def episode(text, *verdict):
    return Episode([], [], completion=text, verdict=Verdict(*verdict))


def reprompt_text(runtime, hints):
    task = STAGES.generate_tasks(runtime, 1, 0).to_pylist()[0]
    ids = teacher_prompt(runtime.renderer, task, hints, runtime.config.algorithm.reprompt)
    return task, ids, ids and runtime.learner.policy.tokenizer.decode(ids)


def test_braces_in_a_question_solution_or_feedback_stay_as_they_are():
    rule = Reprompt(
        template="{question}|{solution}|{feedback}|{other}",
        solution_template="{text}",
        feedback_template="{attempt}{text}",
    )
    hints = Hints("{feedback}", "{question} \\1", "{text}")
    assert write_reprompt("{solution}", hints, rule) == "{solution}|{feedback}|{text}{question} \\1|{other}"


def test_a_wrong_answer_whose_format_earns_a_full_point_is_no_solution():
    group = [episode(text, 1.0, False, "ok", "") for text in "ab"]
    assert hints_for(group, Reprompt()) == [None, None]


def test_an_emptied_solution_still_counts_and_an_unpaired_tag_stays():
    group = [episode(text, 1, True, "ok", "x") for text in ("<think>a</think> ", "<think>b")]
    assert [hints[:2] for hints in hints_for(group, Reprompt())] == [("<think>b", None), ("", None)]


def test_a_long_reprompt_loses_the_middle_of_its_solution_and_keeps_its_instruction_and_header(runtime_with):
    runtime = runtime_with(**sdpo(reprompt={"max_tokens": 150}))
    task, ids, text = reprompt_text(runtime, Hints("START " + "word " * 500 + "so it is 12345."))
    assert 140 < len(ids) <= 150
    assert task["question"] in text
    assert "START" in text
    assert " [...] " in text
    assert "word so it is 12345." in text
    assert text.endswith("Answer the question correctly.</s>assistant:")
    assert reprompt_text(runtime_with(**sdpo(reprompt={"max_tokens": 5})), Hints("a"))[1] is None


@pytest.mark.parametrize("in_examples", [False, True])
def test_earlier_messages_stay_unless_the_examples_are_to_show_their_solutions(runtime_with, in_examples):
    runtime = runtime_with(prompt={"examples": 2}, **sdpo(reprompt={"in_examples": in_examples}))
    task, _, text = reprompt_text(runtime, Hints("Mine."))
    for question, answer in runtime.renderer.solved_examples(task):
        assert (f"{question}</s>assistant: {answer}" in text) != in_examples
        assert (f"This answer was right:\n{answer}" in text) == in_examples


EXAMPLE = {"question": "Which {key}?", "attempt": "tin", "feedback": "Not tin.</s>", "answer": "brass"}


def test_only_the_teacher_sees_the_given_examples_and_only_beside_feedback(runtime_with):
    reprompt = {"template": "{feedback}{question}{solution}", "feedback_template": "{attempt}: {text} "}
    runtime = runtime_with(prompt={"question": "Q: {question}"}, **sdpo(reprompt=reprompt | {"examples": [EXAMPLE]}))
    task, ids, text = reprompt_text(runtime, Hints(None, "Wrong.", "mine"))
    example = "user: tin: Not tin.</s> Q: Which {key}?</s>assistant: brass</s>"
    assert text == f"<s>{example}user: mine: Wrong. Q: {task['question']}</s>assistant:"
    # The end token that the feedback spells has stayed text.
    assert ids.count(runtime.renderer.tokenizer.eos_token_id) == 3
    assert "brass" not in reprompt_text(runtime, Hints("A solution."))[2]
    assert "brass" not in runtime.renderer.tokenizer.decode(runtime.renderer.prompt_ids(task))


@pytest.mark.parametrize("has_right_peers", [False, True])
def test_the_runs_own_examples_are_other_tasks_failures_with_their_right_answers(
    runtime_with, use_verifier, has_right_peers
):
    use_verifier(lambda task, text: right("", text) if text == "peer" else wrong(f"See {task['id']}.", text))
    reprompt = {"template": "{feedback}{question}", "feedback_template": "{text} ", "use_solution": False}
    runtime = runtime_with(**sdpo(reprompt=reprompt | {"own_examples": 2}))
    follow(runtime, ["no"], ["peer" if has_right_peers else "nor"])
    tables, groups = one_draw(runtime)
    tasks = [group[0].task for group in groups]
    batch = [row for row in STAGES.filter_groups(runtime, *tables).to_pylist() if row["sample"] == 0]

    def asked(task):
        return f"user: See {task['id']}. {task['question']}</s>assistant:"

    for task, row in zip(tasks, batch, strict=True):
        others = [other for other in tasks if other is not task][:2]
        shown = "".join(f"{asked(other)} {'peer' if has_right_peers else other['answer']}</s>" for other in others)
        assert runtime.renderer.tokenizer.decode(row["teacher_prompt_ids"]) == f"<s>{shown}{asked(task)}"


@pytest.mark.parametrize(
    ("reprompt", "cause"),
    [
        ({"own_examples": 1, "use_feedback": False}, "they need use_feedback"),
        (
            {"examples": [EXAMPLE | {"attempt": ""}], "feedback_template": "{attempt}{text}"},
            "example 1 needs an attempt",
        ),
        ({"examples": [{"question": "Why?", "answer": "So."}]}, "examples.0.feedback"),
    ],
)
def test_examples_that_cannot_be_shown_are_refused(reprompt, cause):
    with pytest.raises(ValidationError, match=cause):
        Reprompt(**reprompt)


def test_groups_in_which_every_answer_failed_are_learned_from_when_there_is_feedback(run, use_verifier):
    use_verifier(always_wrong("Try again."))
    job = run(rounds=4, **sdpo(dynamic_sampling=True))
    metrics = read_whole_table(job.folder, "metrics").to_pylist()
    assert [(row["groups"], row["teacher_coverage"], row["updates"]) for row in metrics] == [(4, 1, 2)] * 4
    assert "The teacher covered 100% of the answers." in job.folder.report.parent.joinpath("summary.json").read_text()


def test_an_answer_that_broke_the_verifier_is_taught_and_is_never_a_solution():
    broke = [episode("a", 0.0, False, "error", "No such table.") for _ in range(2)]
    assert hints_for(broke, Reprompt(threshold=0)) == [Hints(None, "No such table.", "a")] * 2


def test_without_coverage_neither_the_student_nor_the_teacher_moves(runtime_with, use_verifier):
    use_verifier(has_an_e)
    runtime = runtime_with(**sdpo())
    STAGES.update_ema(runtime, STAGES.train(runtime, 1, one_batch(runtime)))
    student, teacher = runtime.learner.policy.weights(), runtime.learner.average
    use_verifier(always_wrong(" "))
    del runtime.judge
    STAGES.update_ema(runtime, update := STAGES.train(runtime, 2, one_batch(runtime)))
    assert update["updates"].to_pylist() == [0]
    torch.testing.assert_close(
        (runtime.learner.policy.weights(), runtime.learner.average), (student, teacher), atol=0, rtol=0
    )


def test_each_kind_of_teacher_is_the_student_at_first_and_differs_later(runtime_with, use_verifier):
    use_verifier(has_an_e)
    losses = {}
    for teacher in ("ema", "frozen", "trust_region"):
        runtime = runtime_with(
            ema={"tau": 0.5}, training={"minibatches": 1, "warmup_updates": 0}, **sdpo(teacher=teacher)
        )
        batch = one_batch(runtime)
        for number in (1, 2):
            STAGES.update_ema(runtime, update := STAGES.train(runtime, number, batch))
            losses[teacher, number] = update["loss"][0].as_py()
        assert (runtime.learner.average is not None) == (teacher == "ema")
    assert [len({round(loss, 6) for (_, each), loss in losses.items() if each == number}) for number in (1, 2)] == [
        1,
        3,
    ]


def test_a_blend_of_weight_zero_is_exactly_grpo_and_builds_no_teacher(runtime_with, use_verifier):
    use_verifier(has_an_e)
    blend, grpo = runtime_with(**sdpo(weight=0)), runtime_with()
    assert STAGES.train(blend, 1, one_batch(blend)) == STAGES.train(grpo, 1, one_batch(grpo))
    torch.testing.assert_close(blend.learner.policy.weights(), grpo.learner.policy.weights(), atol=0, rtol=0)
    assert blend.learner.average is None


def test_a_routed_blend_distils_only_failures_and_gives_grpo_what_it_does_not_distil(runtime_with, use_verifier):
    verdicts = {"yes": right("Good.", ""), "told": wrong("Say yes.", ""), "untold": wrong("", "")}
    use_verifier(lambda task, text: verdicts[text])
    found = {}
    for routed in (False, True):
        runtime = runtime_with(**sdpo(weight=0.5, routed=routed, group_size=3, reprompt={"use_solution": False}))
        follow(runtime, *([text] for text in verdicts))
        rows = STAGES.filter_groups(runtime, *one_draw(runtime)[0]).to_pylist()[:3]
        found[routed] = [(row["teacher_prompt_ids"] is not None, round(row["advantage"], 1)) for row in rows]
    assert found[False] == [(True, 1.2), (True, -0.6), (False, -0.6)]
    assert found[True] == [(False, 1.2), (True, 0), (False, -0.6)]


def test_routing_needs_both_parts_of_a_blend(runtime_with):
    with pytest.raises(ValidationError, match="needs a weight such as"):
        runtime_with(**sdpo(routed=True))


@pytest.mark.parametrize("heeds", [True, False])
def test_check_says_whether_the_reprompt_helps(runtime_with, use_verifier, heeds):
    """A random model cannot heed a hint, so a sampler stands in for one that does."""
    use_verifier(lambda task, completion: (right if "e" in completion else wrong)("", completion))
    runtime = runtime_with(**sdpo())
    found, sample, tokenizer = probe(runtime), runtime.sampler.engine.sample, runtime.learner.policy.tokenizer

    def heeding(requests, limits):
        told = Completion(tokenizer("e", add_special_tokens=False)["input_ids"], [0.0], "stop_text")
        groups = zip(requests, sample(requests, limits), strict=True)
        return [
            [told] * len(own) if "was right" in tokenizer.decode(asked.prompt_ids) else own for asked, own in groups
        ]

    runtime.sampler.engine.sample = heeding if heeds else sample
    (finding,) = check_teacher(runtime, found)
    assert finding.alarm != heeds
    assert ("100% of answers are right with it" in finding.evidence) == heeds


def test_a_run_whose_reprompts_never_fit_stops_and_says_so(run):
    job = run(rounds=9, **sdpo(reprompt={"max_tokens": 5}))
    assert "Stopped after round 3: for 3 rounds in a row no answer had a teacher" in job.folder.summary.read_text()
