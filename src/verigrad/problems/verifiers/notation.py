"""Read maths as people type it: rewrite it into the LaTeX that math-verify reads, and take units off quantities.

math-verify reads 2e6 as a multiple of Euler's number, pi as p times i, and "5 7" as 12. Its own way with units reads
2t as 2, and does not compare those that it drops.
"""

import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

FUNCTIONS = "sqrt|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|exp|pi"
SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "万": 10**4,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "亿": 10**8,
    "billion": 10**9,
    "bn": 10**9,
    "trillion": 10**12,
}
SCALE = re.compile(rf"(?<=[\d}}]) ?({'|'.join(SCALES)})s?\b", re.IGNORECASE)

_SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
).split()
# Only where it is an answer by itself, since prose is full of "one".
_NUMBER_WORD = re.compile(rf"(?:^|(?<=\bor ))({'|'.join(_SMALL_NUMBERS)})(?=[.!]?$|\. | or )", re.IGNORECASE | re.M)
_PARTS = {
    "half": 2,
    "halves": 2,
    "third": 3,
    "fourth": 4,
    "fifth": 5,
    "tenth": 10,
    "hundredth": 100,
    "thousandth": 1000,
}
_SO_MANY_PARTS = re.compile(rf"(?<=\d)[ -]({'|'.join(_PARTS)})s?\b(?! [a-z]{{3}})")
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_TEXT_COMMAND = re.compile(r"([_{]?)\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|bm|boldsymbol) ?\{([^{}]*)\}")

# In order: markup, then symbols, then words.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>\n]*>>", ""),  # GSM8K's calculator notes
        (r"(?<=[\w)])\*\*(?=[\d(]|-\d)(?![^*\n]{0,40}\*\*(?![\d(-]))", "^"),
        (r"\*\*|`|__|(?<![\w)] )(?<![\w)])\*(?=\w)|(?<=\w)\*(?=[.,](?!\d)|$)", ""),
        (r"(?<=\d)(?:,\\! ?| ?\{, ?\}|\\[,;!] ?|[\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"\\(?:begin|end)\{(?:align|aligned|equation|gather)\*?\}|\\displaystyle|&(?==)", ""),
        (r"\\q?quad|(?<!\\)\\[,;:! ]|~|\xa0", " "),
        (r"\\?[$\"]|[€£¥₹\u201c\u201d]|\bRs\b\.?|(?<!\\)\\[()]", ""),
        (r"\\(?:text)?color ?\{\w+\}|\\underline(?=\{)|\^\{ ?(?:st|nd|rd|th)\}", ""),
        (r"\\operatorname ?\{([a-z]+)\}", r"\\\1 "),
        (r"\\varnothing|∅", r"\\emptyset "),
        (r"\\(?:lor|vee)\b|\u2228", " or "),
        (r"\b([a-z] ?=) ?(-?[\d.]+) +(?:\\\\ ?)?(?=\1)", r"\1\2 or "),
        (r"(?<=\d) : (?=\d)", ":"),
        (r"(?<=\d) ?([万亿])", r" \1 "),
        (r"[\u2212\u2010\u2012\u2013]", "-"),
        (r"\u2217", "*"),
        (r"∛(\d+)", r"\\sqrt[3]{\1}"),
        (r"\u00d7|(?<=\d) ?x ?(?=10\^)", r" \\times "),
        (r"[·⋅]", r" \\cdot "),
        (r"\u00f7", r" \\div "),
        (r"±|\+/-", r" \\pm "),
        (r"≈", r" \\approx "),
        (r"∞|(?<!\\)\binfinity\b", r"\\infty "),
        (r"\u222a", r" \\cup "),
        (r"π", r"\\pi "),
        (r"°|\^ ?\{? ?\\circ\b(?:(?<=\{\\circ)\})?|\\degree\b", " degrees "),
        (r"(?:√|(?<![\\a-z])(?:sqrt|square root of) ?)(\d+(?:\.\d+)?|[a-z]\b)", r"\\sqrt{\1}"),
        (r"(?:√|\\?sqrt) ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
        (r"√", r"\\sqrt"),
        (r"(?<![\\A-Za-z])(?:Pi|pi)\b", r"\\pi "),
        (rf"(?<![\\A-Za-z{{])({FUNCTIONS})(?=[(^_{{]| ?\d| [a-z]\b)", r"\\\1"),
        (r"(?<![\d.])(\d+) +degrees +(\d+) ?(?:'(?!')|\^\{?\\prime\}?)(?! ?\d)", r"\1\\frac{\2}{60} degrees "),
        (r"(\\(?:sin|cos|tan|cot|sec|csc)) ?(\()?([\d.]+) +degrees(?(2) ?\))", r"\1(\\frac{\3\\pi}{180})"),
        (r"(?<![\w.])(\d+(?:\.\d*)?|\.\d+)[eE]\+?(-?\d+)\b", r"\1 \\times 10^{\2}"),
        (r"\^(-?\d+)", r"^{\1}"),
        (r"(?<![\d./])(\d+) (?:and )?(\d+)/(\d+)(?![\d.]\d)", r"\1\\frac{\2}{\3}"),
        (r" ?(?:\\?%|\b(?:percent|per cent|percentage|pct)\b)", r"\\%"),
        (r"(?<![\d})])\\%", " percent"),
        (r"\band/or\b", "or"),
        (r"(?i)\b(?:negative|minus) (?=[\d\\])", "-"),
        (r"(?<=\d) plus (?=[\d\\])", " + "),
        (r"(?<=\d) times (?=[\d\\])", r" \\times "),
        (r"(?<=\d) (?:divided by|over) (?=\d+(?! [a-z])\b)", "/"),
        (r"(?<=\d) to the power (?:of )?(\d+)", r"^{\1}"),
        (r"(?<=\d) squared\b", "^{2}"),
        (r"(?<=\d) cubed\b", "^{3}"),
        (r"(?<=\d) factorial\b", "{!}"),
        (r"(?<=\d) and a half\b", ".5"),
        (r"\bhalf of (?=\d)", r"0.5 \\times "),
        (r"\btwice (?=\d)", r"2 \\times "),
    ]
]
_DISPLAY = re.compile(r"\$\$(.{1,2000}?)\$\$|(?<!\\)\\\[(.{1,2000}?)\\\]", re.DOTALL)
_NUMBER = re.compile(
    r"""
    (?P<digits> [-+]?\ ?(?: [1-9]\d{0,2}(?:[, ]\d{3})+(?:\.\d+)? | \d+(?:\.\d+)? | \.\d+ ) )
    (?: \ *(?:\\times|\\cdot|\*)\ *10\^\{\ ?(?P<exponent>[-+]?\d{1,4})\ ?\} )?
    """,
    re.VERBOSE | re.ASCII,
)


def as_latex(text: str) -> str:
    """The text with its maths in LaTeX, without delimiters or currency signs. A displayed formula gets one line."""
    if "\\begin" not in text:
        # Escaped once too often, as text that went through JSON twice is.
        text = re.sub(r"\\\\(?=[a-z]{2})", r"\\", text)
    text = _DISPLAY.sub(lambda match: f"\n{' '.join((match[1] or match[2]).split())}\n", text)
    text = _SUPERSCRIPT.sub(lambda match: "^" + unicodedata.normalize("NFKC", match[0]), text)
    text = _VULGAR_FRACTION.sub(_as_fraction, text)
    text = unicodedata.normalize("NFKC", text)
    for _ in range(2):
        text = _TEXT_COMMAND.sub(lambda match: f"{match[1]}{match[2]}" if match[1] else f" {match[2]}", text)
    text = re.sub(r"[ \t]+", " ", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = re.sub(r"[ \t]+", " ", text).strip()
    text = _SO_MANY_PARTS.sub(lambda match: f"/{_PARTS[match[1]]}", text)
    return _NUMBER_WORD.sub(lambda match: str(_SMALL_NUMBERS.index(match[1].lower())), text)


def _as_fraction(match: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", match[0]).split("\u2044")
    return f"\\frac{{{numerator}}}{{{denominator}}}"


def plain_number(latex: str) -> Decimal | None:
    """The exact value of a number in digits, which may have separators or a power of ten."""
    match = _NUMBER.fullmatch(latex.strip())
    if not match:
        return None
    return Decimal(f"{re.sub('[, ]', '', match['digits'])}e{match['exponent'] or 0}")


def scaled(latex: str) -> str:
    """Write out words of scale, so that "5 million" becomes 5000000."""
    match = SCALE.search(latex)
    if not match:
        return latex
    number = plain_number(latex[: match.start()].rpartition("=")[2])
    factor = SCALES[match[1].lower()]
    value = f"({latex[: match.start()]}) \\cdot {factor}" if number is None else f"{(number * factor).normalize():f}"
    return scaled(value + latex[match.end() :]) if len(latex) < 200 else latex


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
