"""Take the unit off a quantity.

math-verify's own way reads 2t as 2, and does not compare the units that it drops.
"""

import re
from typing import NamedTuple

# Each unit's spellings, with the usual one first.
_UNITS = [
    spellings.split()
    for spellings in (
        "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, inch inches in, "
        "ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, "
        "ml mL milliliter millilitre, L l liter litre, gal gallon, s sec second, min minute, h hr hour, day, week, "
        "month, yr year, cent, dollar, deg degree, rad radian, N newton, kN, J joule, kJ, W watt, kW, kWh, V volt, "
        "Hz hertz, kHz, Pa pascal, kPa, eV, mol mole, cal calorie, kcal, am AM, pm PM, BC BCE, AD CE, "
        "north, south, east, west"
    ).split(", ")
]
_USUAL = {spelling + plural: unit[0] for unit in _UNITS for spelling in unit for plural in ("", "s")}
del _USUAL["ms"], _USUAL["ss"], _USUAL["Ns"], _USUAL["Js"]

UNIT_WORD = re.compile(rf" ?({'|'.join(name for name in _USUAL if len(name) > 2)})\b")

_POWER = r"(?:\ ?\^\{-?\d\})?"
_UNIT = re.compile(
    rf"""
    (?P<space>\ ?)
    (?P<name> [A-Za-zμΩ]+ | (?=/[a-z]{{2}}) )    # Nothing before "/day".
    (?P<power> {_POWER} )
    (?P<rest> (?: (?:\ ?/\ ?|\ ) [A-Za-z]+ {_POWER} )* ) $    # "/s^2"
    """,
    re.VERBOSE,
)
# Far more often a variable, a constant or a multiplier than a unit.
_NOT_UNITS = {*"abcdefijknopqrtuvwxyzBM", "xy", "ab"}
# Symbols that are too ambiguous to compare, and yet are units after a number and a space.
_OTHER_UNITS = {"A", "C", "F", "K", "ms", "nm", "cc", "sq", "cu", "mA", "kB", "KB", "MB", "GB", "TB"}
_ENDINGS = {"st", "nd", "rd", "th", "mph"}


class Unit(NamedTuple):
    """The parts of a unit such as m/s or cm^2, in their usual spellings. One that is absent or uncommon is empty."""

    name: str = ""
    power: str = ""
    per: str = ""

    def conflicts_with(self, other: "Unit") -> bool:
        return any(own and others and own != others for own, others in zip(self, other, strict=True))


def as_algebra(latex: str, *, is_reference: bool) -> str:
    """A typeset formula in which no variable can be taken for a unit, as the R of "2 \\pi R" could be.

    An answer's "4 \\pi m^2" stays as it is, and is tried both ways. A reference has to mean one thing.
    """
    value, _ = split_unit(latex)
    names = re.findall(r"[^\W\d]+", latex[len(value) :])
    is_measure = all(name in _USUAL or name in _OTHER_UNITS for name in names)
    is_number = not re.search(r"[\\A-Za-z]", value.rpartition("=")[2].replace("\\times", ""))
    if names and is_measure and (is_number or len(names[0]) > 1 or not is_reference):
        return latex
    # A noun, as in "2 men".
    if names and is_number and len(names[0]) > 2:
        return latex
    return re.sub(r"\\pi (?=[A-Za-z])", r"\\pi \\cdot ", re.sub(r"(?<=[\d})]) (?=[A-Za-z])", "", latex))


def split_unit(latex: str, *, is_reference: bool = False) -> tuple[str, Unit]:
    """A quantity without its unit, and the unit.

    In a reference, 2m is algebra and "2 m" is a length.
    """
    for match in filter(None, (_UNIT.match(latex, end.end()) for end in re.finditer(r"[\d})]|\\pi", latex))):
        value, name = latex[: match.start()], match["name"]
        if re.search(r"[A-Za-z]", re.sub(r"\\[a-z]+", "", value.rpartition("=")[2])) or name in _NOT_UNITS:
            continue
        is_known = name in _USUAL or name in _ENDINGS or not name
        if match["space"] or (is_known and not (is_reference and len(name) == 1)):
            per = re.match(r" ?/ ?([A-Za-z]+)", match["rest"])
            return value, Unit(_USUAL.get(name, ""), match["power"].strip(), _USUAL.get(per[1], "") if per else "")
    return latex, Unit()
