"""Check the syllogism logic against NeuBAROCO's labels, and the agreement rule against BLiMP's.

Whether an item is covered depends on its wording alone, never on its label.

NeuBAROCO: Ozeki et al. 2024, CC BY 4.0. BLiMP: Warstadt et al. 2020, CC BY 4.0.
"""

import argparse
import csv
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from verigrad.problems.agreement import parse_subject
from verigrad.problems.syllogism import Statement, entails, parse, terms_of
from verigrad.problems.words import plural, present

NEUBAROCO = Path("neubaroco/NeuBAROCO_NLI.tsv")
BLIMP = Path("blimp/distractor_agreement_relational_noun.jsonl")

# Other ways to say "some". A bare "a" is not one: "A dog is an animal" can mean every dog.
_SENTENCE_REWRITES = (
    (r"^(?:a certain|certain|one) ", "some "),
    (r"^there is an? (.+?) (?:who|that) is ", r"some \1 is "),
)
# Other ways to spell one term. Synonyms, such as "cook" and "chef", stay apart.
_TERM_REWRITES = (
    (r"\bthe ", ""),
    (r"^(.+)'s (.+)$", r"\2 of \1"),
    (r"'s$", ""),
    (r"\binside\b", "in"),
    (r"^friends with\b", "friends of"),
    (r"^human being", "human"),
)
_COMPOUND_TERM = re.compile(r"\b(?:and|or|either|that|who|is|are)\b")
# Neither negation nor tense changes a verb's number.
_IN_THE_PRESENT = {"was": "is", "were": "are"}


class Disagreement(NamedTuple):
    id: str
    label: str
    ours: str
    text: str


@dataclass
class Comparison:
    covered: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    disagreements: list[Disagreement] = field(default_factory=list)

    @property
    def total(self) -> int:
        return self.covered + self.left_out.total()

    def record(self, item: str, label: str, ours: str, text: str) -> None:
        self.covered += 1
        if ours != label:
            self.disagreements.append(Disagreement(item, label, ours, text))


def _rewrite(text: str, rules: tuple[tuple[str, str], ...]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def read_syllogism(text: str) -> list[Statement] | str:
    """Two premises and a hypothesis over three terms, or the reason why `text` is not that."""
    sentences = [" ".join(sentence.split()) for sentence in text.lower().split(".") if sentence.strip()]
    statements = [found for sentence in sentences if (found := parse(_rewrite(sentence, _SENTENCE_REWRITES)))]
    if len(statements) < len(sentences):
        return "a sentence is not an all, no or some statement"
    if any(_COMPOUND_TERM.search(term) for term in terms_of(statements)):
        return "a term is compound"

    spelled = {term: _rewrite(term, _TERM_REWRITES).split() for term in terms_of(statements)}
    vocabulary = {word for words in spelled.values() for word in words}
    name = {
        term: " ".join(plural(word) if plural(word) in vocabulary else word for word in words)
        for term, words in spelled.items()
    }
    statements = [Statement(mood, name[subject], name[predicate]) for mood, subject, predicate in statements]
    if len(statements) != 3 or len(terms_of(statements)) != 3:
        return "not two premises over three terms, mostly because a term is reworded"
    return statements


def check_neubaroco(path: Path) -> Comparison:
    comparison = Comparison()
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    for row in rows:
        text = f"{row['premises_en']} {row['hypothesis_en']}"
        read = read_syllogism(text) if row["inference-type"] == "syllogism" else "not a syllogism"
        if isinstance(read, str):
            comparison.left_out[read] += 1
            continue
        *premises, hypothesis = read
        if entails(premises, hypothesis):
            ours = "entailment"
        else:
            ours = "contradiction" if entails(premises, hypothesis.denied()) else "neutral"
        comparison.record(row["ID"], row["gold"], ours, text)
    return comparison


def _finite_verb(words: str) -> str:
    verb = words.split()[0].removesuffix("n't")
    return _IN_THE_PRESENT.get(verb, verb)


def choose_verb(offered: set[str], *, plural_subject: bool) -> str:
    """The one of two forms that the inflection rules give, or "neither" if they do not produce the pair."""
    for plain in (*sorted(offered), "be"):
        if {present(plain, plural_subject=many) for many in (False, True)} == offered:
            return present(plain, plural_subject=plural_subject)
    return "neither"


def check_blimp(path: Path) -> Comparison:
    comparison = Comparison()
    for line in path.read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        subject = parse_subject(row["one_prefix_prefix"])
        if subject is None:
            comparison.left_out["the subject is outside the grammar"] += 1
            continue
        good, bad = _finite_verb(row["one_prefix_word_good"]), _finite_verb(row["one_prefix_word_bad"])
        ours = choose_verb({good, bad}, plural_subject=subject.plural)
        comparison.record(row["pairID"], good, ours, row["sentence_good"])
    return comparison


def _report(name: str, comparison: Comparison) -> None:
    agreed = comparison.covered - len(comparison.disagreements)
    print(f"{name}: {comparison.covered} of {comparison.total} items covered, {agreed} agree")
    for reason, count in comparison.left_out.most_common():
        print(f"  left out, {count}: {reason}")
    for item in comparison.disagreements:
        print(f"  id {item.id}: labelled {item.label}, found {item.ours}: {item.text}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help=f"the folder that holds {NEUBAROCO} and {BLIMP}")
    folder = parser.parse_args().data_dir
    for file in (NEUBAROCO, BLIMP):
        if not (folder / file).is_file():
            parser.error(f"{folder / file} does not exist")
    _report("NeuBAROCO", check_neubaroco(folder / NEUBAROCO))
    _report("BLiMP", check_blimp(folder / BLIMP))


if __name__ == "__main__":
    main()
