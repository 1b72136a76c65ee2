"""The `choice` verifier: the stated answer names the right option, by its letter or its text."""

import re
import string
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from verigrad.problems.verifiers import exact, hedges
from verigrad.problems.verifiers.exact import after_phrase, ends_answer, plain
from verigrad.problems.verifiers.stated import Statement, accepted_answers, final_statements, question_of, reply_of
from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.types import Verdict

Options = Mapping[str, str]

# So many second guesses are read after one answer.
_MOST_GUESSES = 10

_MARKUP = r"[*_`$\"'{}]|\\(?:text|math|boxed)[a-z]{0,6}|\\[()\[\] ]"
_LETTER = re.compile(
    rf"""
    (?:\s|[-•#]|{_MARKUP}){{0,12}}
    (?P<named>(?:option|choice|letter)\ (?:{_MARKUP}){{0,4}})?
    (?P<bracket>[(\[]{{1,2}}\ ?)? (?P<letter>[a-z]) (?![^\W_]|['\u2019]\w|[-.]\w|\+\+) (?:\ ?[)\]]{{1,2}})?
    (?:{_MARKUP}){{0,6}}
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Before any other word, "A" and "I" and small letters are words themselves: "A bird", "I think".
_WORD_FOLLOWS = re.compile(r" (?!(?:because|since|is|or|and)\b)\w")
_BEFORE_TEXT = re.compile(r"^[.:,]?[* ]{0,4}(?:[-\u2013\u2014] )?\(?")
_REJECTED = re.compile(r"[ .:,)*-]{0,4}(?:is )?(?:not\b(?! [A-Z(])|wrong|incorrect)|\?|\+\d| isn't| can(?:not|'t)")
_REASON = re.compile(r"\b(?:because|since|(?<!well )as(?! well)|not|while|whereas|rather than|unlike|instead of)\b")
_JOINER = re.compile(rf"[,;/|&+(和]|\band\b|{hedges.ALTERNATIVE.pattern}|\s(?=\(?(?-i:[A-Z])\b)", re.IGNORECASE)
_AROUND_LETTERS = re.compile(rf"\b(?:and|[Oo]ptions?|[Bb]oth)\b|{_MARKUP}|[\s,;&和()\[\].]")
_FULL_WIDTH = re.compile("[\uff01-\uff5e]")
_APPROVED = re.compile(r" is (?:the (?:correct|right|best) (?:answer|option|choice)|the answer|correct)\b")
_ALSO_RIGHT = re.compile(
    r"(?<!\w)\(?([A-Z])\)? (?:is|(?:could|might|may|would) be) (?:also|equally) (?:correct|right)\b"
)
_LAST_BOLD = re.compile(r" is:?\s{1,4}(\*\*[^*\n]{1,200}\*\*)\.?$")
_BETWEEN_OPTIONS = re.compile(rf"^(?:[ .*)?,;/|&]|\band\b|{hedges.ALTERNATIVE.pattern}){{0,12}}", re.IGNORECASE)
_LIST_GOES_ON = re.compile(r"[,;] | ?[/|&] ?\D| (?:or|and) | \((?:[A-Z]\)|or )")
_ONE_WORD_LABEL = re.compile(r"^\*{0,2}[^\s:\uff1a]{2,20} ?[:\uff1a]")
_LABELLED_LINE = re.compile(r"^[-* ]{0,4}\(?[A-Z][.):]", re.MULTILINE)
_CHOOSING = re.compile(
    rf"(?:{hedges.CONCLUSION.pattern}|\bI(?: would|'d| will|'ll)? (?:choose|pick|select|go with|say|think)\b)"
    r",? (?:it(?:'s| is| must be) )?|^ ?It(?:'s| is| must be) ",
    re.IGNORECASE,
)


class _Named(NamedTuple):
    letter: str
    # The text after the option's letter, or after its text if that is given too.
    rest: str


def is_multiple_choice(task: Mapping[str, Any]) -> bool:
    """Whether the task's answer is one of the options that its question lists, or a letter in brackets."""
    options = options_of(question_of(task))
    answers = accepted_answers(task)
    if not options:
        return all(re.fullmatch(r"\([A-Z]\)", answer) for answer in answers)
    return all(_reference_letter(answer, options) or _letters_in(answer, options) for answer in answers)


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    question = question_of(task)
    options = options_of(question)
    answers = accepted_answers(task)
    accepted = [_reference_letter(answer, options) for answer in answers]
    if None in accepted:
        if wanted := _letters_in(answers[0], options):
            return _verify_several(wanted, reply_of(completion), options)
        if _is_unlettered_option(answers[0], question):
            return exact.verify(task, completion)
        raise ValueError(f"the answer '{task['answer']}' is neither the letter nor the text of one of the options")

    letters = _chosen(_in_ascii_forms(reply_of(completion)), {k: _in_ascii_forms(v) for k, v in options.items()})
    if len(letters) != 1:
        return malformed(f"Answer with the letter of one option{': ' if options else ''}{', '.join(options)}.")
    (letter,) = letters
    return right(f"{letter} is right.", letter) if letter in accepted else wrong(f"{letter} is not right.", letter)


def _verify_several(wanted: set[str], reply: str, options: Options) -> Verdict:
    """Where several options are right, the answer is one list of them all."""

    def listed(text: str) -> frozenset[str]:
        sentence = hedges.first_sentence_of(text.strip())
        rest = text.strip()[len(sentence) :]
        letters = _letters_in(_REASON.split(sentence, maxsplit=1)[0], options)
        return frozenset(() if hedges.is_hedged(rest, sentence) else letters)

    reply = _in_ascii_forms(reply)
    statements = final_statements(reply, lambda statement: _LETTER.match(statement.text) or listed(statement.text))
    lists = {listed(statement.text) for statement in statements} or {listed(reply)}
    if len(lists) > 1 or not all(lists):
        return malformed("Answer with the letters of all the right options, with commas between them.")
    (letters,) = lists
    given = ", ".join(sorted(letters))
    return right(f"{given} is right.", given) if letters == wanted else wrong(f"{given} is not right.", given)


def _letters_in(text: str, options: Options) -> set[str]:
    """The letters of a text that is only a list of options, such as "A, C", "(A) and (C)" or "AC"."""
    letters = _AROUND_LETTERS.sub("", text)
    return set(letters) if set(letters) <= options.keys() and len(set(letters)) == len(letters) else set()


def _in_ascii_forms(text: str) -> str:
    """With the full-width letters and commas of Chinese and Japanese as their usual ones."""
    return _FULL_WIDTH.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text).replace("\u3001", ",")


def _is_unlettered_option(answer: str, question: str) -> bool:
    bullets = [plain(line[2:]) for line in question.splitlines() if line.startswith(("- ", "* ", "• "))]
    return plain(answer) in (*exact.YES_OR_NO, *bullets)


def _reference_letter(answer: str, options: Options) -> str | None:
    """The letter of the option that a reference is, with nothing beside it."""
    stated = final_statements(answer, lambda statement: True)
    for text in (answer, *(statement.text for statement in stated[:1])):
        named = _opening(text, options)
        if named and not named.rest.strip(" .)"):
            return named.letter
    # A worked answer: "B. Paris is the capital."
    named = _by_letter(answer, options)
    is_labelled = named and options and re.match(r"\(?[A-Z][.)]\s", answer) and len(_offered(answer, options)) == 1
    return named.letter if named and is_labelled else None


def _chosen(reply: str, options: Options) -> set[str]:
    """The letters of all the options that the reply gives as its answer."""

    def offered(statement: Statement) -> set[str]:
        letters = _offered(statement.text, options)
        if letters or statement.kind == "phrase":
            return letters
        # "Answer: The one that floats is C."
        sentence = hedges.first_sentence_of(statement.text)
        subject, verb, _ = sentence.rpartition(" is ")
        complement = statement.text[len(subject + verb) :] if verb else ""
        return _concluded(sentence, options) or _offered(complement, options)

    statements = final_statements(reply, offered)
    if statements:
        return set().union(*map(offered, statements))
    for find in (_concluded, _offered, _last_line, _singled_out):
        if letters := find(reply, options):
            return letters
    return set()


def _singled_out(reply: str, options: Options) -> set[str]:
    """The options of which the reply says "C is the right choice", or with which it ends as "... is **C. cork**"."""
    letters = set()
    for sentence in hedges.SENTENCE_END.split(reply)[-_MOST_GUESSES:]:
        clause = _CHOOSING.split(sentence)[-1].strip()
        named = _opening(clause, options)
        if named and _APPROVED.match(named.rest):
            letters |= _offered(clause, options)
    bold = _LAST_BOLD.search(reply[-250:])
    if bold and len(re.findall(r" is:?\s{1,4}\*\*", reply)) == 1:
        letters |= _offered(bold[1], options)
    is_doubted = hedges.ALTERNATIVE.search(reply[-250:])
    return set() if is_doubted or not letters else letters | set(_ALSO_RIGHT.findall(reply))


def _concluded(reply: str, options: Options) -> set[str]:
    """The options after the last line's closing "so" or "I choose", if it stops at them."""
    lead_ins = list(_CHOOSING.finditer(reply))
    if not lead_ins:
        return set()
    last = lead_ins[-1]
    text = reply[last.end() :]
    named = _opening(text, options)
    if "\n" in text or not named or not ends_answer(named.rest) or hedges.guess_before(reply[: last.start()]):
        return set()
    earlier = reply[lead_ins[-2].end() : last.start()] if len(lead_ins) > 1 else ""
    if hedges.CONCLUSION.match(last[0]) or hedges.replaces(earlier):
        return _offered(text, options)
    return _offered(text, options) | _offered(earlier, options)


def _last_line(reply: str, options: Options) -> set[str]:
    """The option that stands alone below the reasoning, unless it ends a list of options."""
    above, _, line = reply.rpartition("\n")
    # "Antwort: C", in any language.
    named = _opening(line, options) or _opening(_ONE_WORD_LABEL.sub("", line), options)
    previous = above.rstrip().rpartition("\n")[2]
    if not named or named.rest.strip(" .*)") or _opening(previous, options) or hedges.ALTERNATIVE.search(previous):
        return set()
    return {named.letter}


def _offered(text: str, options: Options) -> set[str]:
    """The option that the text opens with, and any that it offers beside it."""
    named = _opening(text, options)
    if not named or _REJECTED.match(named.rest):
        return set()
    rest = named.rest
    line, _, below = rest.partition("\n")
    clause = _REASON.split(hedges.first_sentence_of(line[:200]), maxsplit=1)[0]
    guesses = []
    for joiner in list(_JOINER.finditer(clause))[:_MOST_GUESSES]:
        # Further on, an option's text is part of an explanation: "lighter than lead, granite and steel".
        if len(clause[: joiner.start()].split()) <= 1 or _by_letter(clause[joiner.end() :], options):
            guesses.append(clause[joiner.end() :])
    guesses += hedges.second_guesses(rest)[:_MOST_GUESSES]
    guesses += _ALSO_RIGHT.findall(rest)[:_MOST_GUESSES]
    # "B. Rome" names two options if Rome is A.
    beside = _BEFORE_TEXT.sub("", line, count=1)
    if _is_alone(beside, options):
        guesses.append(beside)
    # In a list each line opens with an option. Below a bare answer, lines that discuss the options are no list.
    next_line = below.lstrip().partition("\n")[0]
    is_discussion = not line.strip(" .*)") and len(_LABELLED_LINE.findall(below)) > 1
    is_item = _LABELLED_LINE.match(next_line) or _is_alone(hedges.first_sentence_of(next_line), options)
    if _is_alone(next_line, options) or (is_item and not is_discussion):
        guesses.append(next_line)
    others = filter(None, (_opening(guess, options, in_list=True) for guess in guesses))
    return {named.letter} | {other.letter for other in others if not _REJECTED.match(other.rest.lstrip("?"))}


def _is_alone(line: str, options: Options) -> bool:
    """Whether the line names options and says nothing about them."""
    for _ in range(_MOST_GUESSES):
        named = _opening(line, options, in_list=True)
        if not named:
            return False
        line = _BETWEEN_OPTIONS.sub("", named.rest, count=1)
        if not line:
            break
    return True


def _opening(text: str, options: Options, *, in_list: bool = False) -> _Named | None:
    """The option that the text starts with. Its text is tried first, since that may start with "A" or "C. elegans"."""
    longest_first = sorted(options.items(), key=lambda option: -len(option[1]))
    for match_case in (True, False):
        for letter, option in longest_first:
            if not option or option.upper() in options:
                continue
            rest = after_phrase(text, option, match_case=match_case)
            if rest is None:
                continue
            if ends_answer(rest) or _LIST_GOES_ON.match(rest) or (in_list and rest.startswith((")", "?"))):
                return _Named(letter, rest)
    return _by_letter(text, options)


def _by_letter(text: str, options: Options) -> _Named | None:
    match = _LETTER.match(text)
    if not match:
        return None
    letter, rest = match["letter"].upper(), text[match.end() :]
    if letter not in (options or string.ascii_uppercase):
        return None
    after_text = after_phrase(_BEFORE_TEXT.sub("", rest, count=1), options[letter]) if options.get(letter) else None
    if after_text is not None and not after_text[:1].isalnum():
        return _Named(letter, after_text)
    could_be_word = match["letter"] in "AI" or match["letter"].islower()
    is_marked = match["named"] or match["bracket"] or match.end() > match.end("letter")
    if could_be_word and not is_marked and _WORD_FOLLOWS.match(rest):
        return None
    return _Named(letter, rest)


_LABELS = (
    re.compile(r"^[ \t]{0,9}(?:[-*] )?\*{0,2}[(\[]?([A-Z])(?:[)\]]|[.:](?=[ *]))\*{0,2} *", re.MULTILINE),
    re.compile(r"(?<!\S)\(?([A-Z])[.):] +"),
    # As competition problems are typeset: \textbf{(A)}\ 12 \qquad
    re.compile(r"\\(?:text|math)[a-z]{0,2} ?\{ ?\(([A-Z])\)[\\ ]{0,3}\}[\\ ]?(?![a-z])"),
    re.compile(r"^[ \t]{0,9}\(?([a-z])[.)] +", re.MULTILINE),
)


def options_of(question: str) -> dict[str, str]:
    """Each option's text by its letter. They run from A, on lines of their own or else in a row."""
    for label in _LABELS:
        marks = _last_run(list(label.finditer(question)))
        if marks:
            ends = [*(mark.start() for mark in marks[1:]), None]
            texts = (question[mark.end() : end].partition("\n")[0] for mark, end in zip(marks, ends, strict=True))
            return {mark[1].upper(): _trimmed(text) for mark, text in zip(marks, texts, strict=True)}
    return {}


def _last_run(marks: list[re.Match[str]]) -> list[re.Match[str]]:
    """The last labels that go A, B and so on, since solved examples may come before the question."""
    last: list[re.Match[str]] = []
    run: list[re.Match[str]] = []
    for mark in marks:
        letter = mark[1].upper()
        if letter == "A":
            run = [mark]
        elif run and string.ascii_uppercase.index(letter) == len(run):
            run.append(mark)
            last = run
    return last


def _trimmed(text: str) -> str:
    text = text.replace("\\qquad", "").strip()
    return text.rstrip(",;?. ").removeprefix("$").removesuffix("$") or text
