"""The task families. To add one, write a module with a `FAMILY` and list it here."""

from verigrad.problems import agreement, movement, propositional, syllogism
from verigrad.problems.family import Family
from verigrad.problems.inference import LogicFamily
from verigrad.problems.verifiers.verdict import Verifier

FAMILIES: dict[str, Family] = {
    family.name: family for family in (syllogism.FAMILY, propositional.FAMILY, agreement.FAMILY, movement.FAMILY)
}

LOGIC_FAMILIES = tuple(name for name, family in FAMILIES.items() if isinstance(family, LogicFamily))
VERIFIERS: dict[str, Verifier] = {name: family.verify for name, family in FAMILIES.items()}
