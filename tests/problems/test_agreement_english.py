"""The agreement rule against model-labelled sentences that no generator wrote."""

import pytest

from verigrad.problems import words
from verigrad.problems.agreement import parse_subject, verify
from verigrad.problems.words import is_plural, past, plural


def task(subject, verb):
    return {"question": f"Write this in the present tense: {subject} (to {verb})."}


@pytest.mark.parametrize(
    ("subject", "verb", "good", "bad"),
    [
        ("The nurse near the pilots", "sing", "sings", "sing"),
        ("The nurses near the pilot", "sing", "sing", "sings"),
        ("The coach behind the coaches", "cry", "cries", "cry"),
        ("The old women opposite the child", "relax", "relax", "relaxes"),
        ("The child beside the people", "pray", "prays", "pray"),
        ("The people above the fisherman", "blush", "blush", "blushes"),
        ("The actress below the men", "blush", "blushes", "blush"),
        ("The judge that the poets admire", "wait", "waits", "wait"),
        ("The judges that the poet admires", "wait", "wait", "waits"),
        ("The children near the cook who met the guard", "study", "study", "studies"),
        ("The cook and the guard near the poet who saw the judge", "run", "run", "runs"),
        ("One of the cooks near the poets that the judges trust", "worry", "worries", "worry"),
        ("Each of the children behind the guards", "go", "goes", "go"),
        ("Every boy and every girl", "smile", "smiles", "smile"),
        ("The keys to the cabinet", "be", "are", "is"),
    ],
)
def test_the_verb_agrees_with_the_head(subject, verb, good, bad):
    assert verify(task(subject, verb), f"{subject} {good}.").correct
    verdict = verify(task(subject, verb), f"{subject} {bad}.")
    assert (verdict.reward, verdict.status) == (-1.0, "ok")
    assert f"'{bad}' does not fit" in verdict.feedback


@pytest.mark.parametrize(
    ("completion", "status", "reason"),
    [
        ("The nurse near the pilots sing.", "ok", "'nurse', which is singular"),
        ("The nurses near the pilots sing.", "malformed", "Keep the subject"),
        ("The nurse sings.", "malformed", "Keep the subject"),
        ("The nurse near the pilots sing or sings.", "malformed", "Keep the subject"),
        ("The nurse near the pilots sing, sings.", "malformed", "Keep the subject"),
        ("The nurse near the pilots sing/sings.", "malformed", "simple present"),
        ("The nurse near the pilots sang.", "malformed", "simple present"),
        ("The nurse near the pilots is singing.", "malformed", "simple present"),
        ("sings", "malformed", "whole sentence"),
    ],
)
def test_wrong_grammar_is_told_apart_from_bad_format(completion, status, reason):
    verdict = verify(task("The nurse near the pilots", "sing"), completion)
    assert (verdict.reward, verdict.status) == (-1.0, status)
    assert reason in verdict.feedback


def test_commas_around_a_modifier_are_accepted():
    assert verify(task("The nurse who met the pilots", "sing"), "The nurse, who met the pilots, sings.").correct


@pytest.mark.parametrize(
    "subject",
    [
        "The dog beneath the cats",
        "The dogs the cat chased",
        "The black and white dog",
        "A lot of dogs",
        "The majority of the voters",
        "These sheep",
        "A series of talks",
        "Dogs",
        "",
    ],
)
def test_a_subject_outside_the_grammar_is_refused_and_not_guessed(subject):
    assert parse_subject(subject) is None


def test_every_noun_of_the_vocabulary_shows_its_number():
    for noun in (*words.PEOPLE, *words.IRREGULAR_PEOPLE, *words.THINGS):
        assert (is_plural(noun), is_plural(plural(noun))) == (False, True), noun


def test_inflection_follows_english_spelling():
    nouns = "bench box key radio story child person woman human"
    assert " ".join(map(plural, nouns.split())) == "benches boxes keys radios stories children people women humans"
    verbs = "carry stay admire fix teach hide"
    assert " ".join(map(past, verbs.split())) == "carried stayed admired fixed taught hid"
