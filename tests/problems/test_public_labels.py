"""Pin what scripts/check_public_labels.py finds. The explanations of the disagreements are model-written."""

import runpy
from pathlib import Path
from types import SimpleNamespace

from public_data import data_file

ROOT = Path(__file__).resolve().parents[2]
script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "check_public_labels.py")))


def test_the_syllogism_logic_differs_from_neubaroco_only_on_the_known_items():
    found = script.check_neubaroco(data_file(script.NEUBAROCO))
    assert (found.covered, found.total) == (571, 790)
    assert {int(item.id): item.ours for item in found.disagreements} == {
        # These turn on whether a term has a member, which the data assumes elsewhere, as in 393 and 417.
        205: "entailment",
        **dict.fromkeys([608, 617, 625], "contradiction"),
        # The premises keep two terms apart, and the hypothesis says that they overlap.
        **dict.fromkeys([609, 618, 693], "contradiction"),
        # The valid form Darii.
        695: "entailment",
        # The premises give "some are", which settles neither "all are" nor "some are not".
        **dict.fromkeys([660, 696, 697, 770], "neutral"),
        # Both premises are particular, so they may be about different individuals.
        768: "neutral",
    }


def test_the_agreement_rule_matches_all_of_blimp():
    found = script.check_blimp(data_file(script.BLIMP))
    assert (found.covered, found.total, found.disagreements) == (1000, 1000, [])


def test_a_wrong_inference_label_is_reported_and_stays_covered(tmp_path):
    premises = "All of Ann's cousins are pilots. One baker is a cousin of Ann."
    rows = [
        ("ID", "premises_en", "hypothesis_en", "gold", "inference-type"),
        ("1", premises, "A certain baker is a pilot.", "entailment", "syllogism"),
        ("2", premises, "No baker is a pilot.", "neutral", "syllogism"),
        ("3", premises, "Some bakers are aviators.", "entailment", "syllogism"),
    ]
    (tmp_path / "items.tsv").write_text("\n".join("\t".join(row) for row in rows))
    found = script.check_neubaroco(tmp_path / "items.tsv")
    assert (found.covered, found.total) == (2, 3)
    assert [item[:3] for item in found.disagreements] == [("2", "neutral", "contradiction")]


def test_a_wrong_agreement_label_is_reported(tmp_path):
    (tmp_path / "pairs.jsonl").write_text(
        '{"pairID": "7", "sentence_good": "The lid of the jars were loose.", '
        '"one_prefix_prefix": "The lid of the jars", "one_prefix_word_good": "were", "one_prefix_word_bad": "was"}'
    )
    assert [item[:3] for item in script.check_blimp(tmp_path / "pairs.jsonl").disagreements] == [("7", "are", "is")]
