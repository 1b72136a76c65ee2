"""Take the unit off a quantity.

math-verify's own way reads 2t as 2, and does not compare the units that it drops.
"""

import re

# Each unit's spellings, with the usual one first.
_UNITS = [
    spellings.split()
    for spellings in (
        "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, inch inches, "
        "ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, "
        "ml mL milliliter millilitre, L l liter litre, gal gallon, s sec second, min minute, h hr hour, day, week, "
        "month, yr year, cent, dollar, deg degree, rad radian"
    ).split(", ")
]
_USUAL = {spelling + plural: unit[0] for unit in _UNITS for spelling in unit for plural in ("", "s")}
del _USUAL["ms"], _USUAL["ss"]

UNIT_WORD = re.compile(rf" ?({'|'.join(name for name in _USUAL if len(name) > 2)})\b")

_POWER = r"(?:\ ?\^\{-?\d\})?"
_UNIT = re.compile(
    rf"""
    (?P<space>\ ?)
    (?P<name> [A-Za-zμΩ]+ | (?=/[a-z]{{2}}) ) {_POWER}    # "cm^2", or nothing before "/day"
    (?: (?:\ ?/\ ?|\ ) [A-Za-z]+ {_POWER} )* $            # "/s^2"
    """,
    re.VERBOSE,
)
# Far more often a variable, a constant or a multiplier than a unit.
_NOT_UNITS = {*"abcdefijknopqrtuvwxyzBM", "xy", "ab"}
_ENDINGS = {"st", "nd", "rd", "th", "mph"}


def split_unit(latex: str, *, is_reference: bool = False) -> tuple[str, str | None]:
    """A quantity without its unit, and the unit's usual spelling if it is a common one.

    In a reference, 2m is algebra and "2 m" is a length.
    """
    for match in filter(None, (_UNIT.match(latex, end.end()) for end in re.finditer(r"[\d})]|\\pi", latex))):
        value, name = latex[: match.start()], match["name"]
        if re.search(r"[A-Za-z]", re.sub(r"\\[a-z]+", "", value.rpartition("=")[2])) or name in _NOT_UNITS:
            continue
        is_known = name in _USUAL or name in _ENDINGS or not name
        if match["space"] or (is_known and not (is_reference and len(name) == 1)):
            return value, _USUAL.get(name)
    return latex, None
