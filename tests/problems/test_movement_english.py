"""The movement rules against model-labelled questions that no generator wrote."""

import pytest

from verigrad.problems.movement import verify

# A statement, its grammatical questions, and wrong ones with a part of the explanation that each should get.
CASES = {
    "The cook will lift [the boxes].": (
        ["What will the cook lift?"],
        {
            "Who will the cook lift?": "the word for things",
            "What the cook will lift?": "'will' carries",
            "What will the cook lift the boxes?": "leave those words out",
            "What will the cook lifts?": "plain form",
            "What can the cook lift?": "'will' carries",
            "Who will lift the boxes?": "the word for things",
        },
    ),
    "The cook teaches [the poets].": (
        ["Who does the cook teach?", "Whom does the cook teach?"],
        {
            "What does the cook teach?": "the word for people",
            "Who do the cook teach?": "'does' carries",
            "Who did the cook teach?": "'does' carries",
            "Who does the cook teaches?": "plain form",
            "Who teaches the cook?": "'does' carries",
        },
    ),
    "The cooks carry [the lamp].": (["What do the cooks carry?"], {"What does the cooks carry?": "'do' carries"}),
    "The cooks bought [the lamp].": (["What did the cooks buy?"], {"What did the cooks bought?": "plain form"}),
    "[The pilot] met the guards.": (
        ["Who met the guards?"],
        {"Whom met the guards?": "about the subject", "Who did the guards meet?": "about the subject"},
    ),
    "[The pilots] help the guard.": (["Who helps the guard?"], {"Who helped the guard?": "about the subject"}),
    "The nurse spoke to [the judge].": (
        ["Who did the nurse speak to?", "Whom did the nurse speak to?", "To whom did the nurse speak?"],
        {"Who did the nurse speak?": "unchanged", "To whom did the nurse speak to?": "unchanged"},
    ),
    "The poet who can swim must fix [the gate].": (
        ["What must the poet who can swim fix?", "What must the poet, who can swim, fix?"],
        {"What can the poet who swim must fix?": "'must' carries", "What must the poet fix?": "unchanged"},
    ),
    "The poets who can swim broke [the gate].": (
        ["What did the poets who can swim break?"],
        {"What can the poets who swim broke?": "'did' carries"},
    ),
    "The judge thinks that the cook sold [the piano].": (
        ["What does the judge think that the cook sold?", "What does the judge think the cook sold?"],
        {"What does the judge think did the cook sell?": "unchanged", "What did the cook sell?": "'does' carries"},
    ),
    "The judges said that [the cook] can help the poet.": (
        ["Who did the judges say can help the poet?"],
        {
            "Who did the judges say that can help the poet?": "Leave out 'that'",
            "Whom did the judges say can help the poet?": "cannot stand for a subject",
        },
    ),
}


def ask(statement, completion):
    return verify({"question": f"Ask about the words in brackets: {statement}"}, completion)


@pytest.mark.parametrize("statement", CASES)
def test_every_grammatical_question_passes_and_they_vote_together(statement):
    verdicts = [ask(statement, question) for question in CASES[statement][0]]
    assert all(verdict.correct for verdict in verdicts)
    assert len({verdict.extracted for verdict in verdicts}) == 1


@pytest.mark.parametrize("statement", CASES)
def test_a_wrong_question_is_told_its_fault(statement):
    for question, reason in CASES[statement][1].items():
        verdict = ask(statement, question)
        assert (verdict.reward, verdict.status) == (-1.0, "ok"), question
        assert reason in verdict.feedback, question


@pytest.mark.parametrize("completion", ["The cook will lift what?", "Will the cook lift it?", "What?", "the boxes"])
def test_what_is_no_wh_question_is_malformed(completion):
    assert ask("The cook will lift [the boxes].", completion).status == "malformed"
