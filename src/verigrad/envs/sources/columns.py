"""Find which column of a row holds which part of a task."""

import itertools
import re
import string
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from verigrad.envs.sources.code_rows import complete_code_parts, row_tests
from verigrad.envs.sources.conversations import is_transcript
from verigrad.problems.verifiers.cells import RowError, as_passage, as_text, follow, listed, plain_name, structure_in
from verigrad.problems.verifiers.code.exercise import REFERENCE_COLUMNS
from verigrad.problems.verifiers.code.task_tests import TEST_COLUMNS
from verigrad.util.errors import suggest

# For each part, its usual names. An earlier rank wins, and two names of one rank must hold the same.
USUAL_NAMES = {
    "question": (
        "question prompt problem query",
        "messages conversations",
        "conversation question_text question_stem problem_statement",
        "instruction",
        "input inputs",
        "task",
        "text",
        "sentence",
        "goal",
        "ctx",
        "hypothesis conclusion claim statement",
    ),
    "answer": (
        "correct_answer final_answer",
        "answer",
        "ground_truth gold gold_answer expected expected_answer expected_output target reference answer_key",
        "reward_model",
        "correct_option correct_choice best_answer reference_answer gold_label",
        "answers golden_answers targets",
        "answer_index answer_idx correct_index cop",
        "solution",
        "label",
        "output response completion",
        "correct",
    ),
    "reasoning_steps": ("reasoning_steps", "steps", "solution", "reasoning", "rationale", "explanation", "exp"),
    "id": ("id", "unique_id", "task_id", "problem_id", "question_id", "uuid"),
    "difficulty": ("difficulty", "level"),
    "category": ("category", "subject", "topic", "type", "data_source"),
    "split": ("split",),
    "choices": (
        "choices options",
        "answer_choices answer_options endings candidates",
        "target_scores",
        "mc1_targets multiple_choice_targets",
    ),
    "system": ("system system_prompt system_message",),
    "prefill": ("prefill assistant_prefill",),
    "history": ("history",),
}
# A name that is none of those is still understood if it is made of these words alone: one of the first set, and any of
# the second. So `correct_answer_num` is the answer, and `answer_type` and `model_answer` are not.
NAME_WORDS = {
    "question": ("question problem prompt query", "text stem body statement content user input full"),
    "answer": (
        "answer answers solution solutions correct ideal decision gold golden",
        "right true final short ground truth expected reference text value key label letter option choice ending "
        "matching behavior index idx num number",
    ),
}
# Columns that go before the question, wherever the file has them. `flores_passage` and `sentence2` count too.
PASSAGES = frozenset(
    "context contexts passage passages paragraph paragraphs article story narrative document documents premise "
    "premises background scenario evidence dialogue sentence instruction instructions".split()
)
# These count only as whole names.
OTHER_PASSAGES = frozenset("body table support text task_prefix".split())
KNOWN_NAMES = {name for ranks in USUAL_NAMES.values() for name in " ".join(ranks).split()} | PASSAGES | OTHER_PASSAGES
# A column's stem, and then its letter or number: `A`, `option_b`, `ending0`.
NUMBERED = re.compile(r"(.*?)_?([a-z]|\d{1,2})")
# A stem of options ends in one of these.
OPTION_STEMS = frozenset(["", *"option options opt op choice answer ans ending sol candidate alternative quiz".split()])
WRONG_OPTIONS = re.compile(r"(?:distractor|(?:incorrect|wrong)_(?:answer|option|choice))(?:s|_?\d{1,2})?")
# A column with one of these words in its name is about the task or its answer, and the model is not to see it.
ASIDES = frozenset(
    "id ids uid uuid idx index key hash source sources url link title name author license citation canary date split "
    "meta metadata info extra tag tags keywords model category subject topic type domain note notes comment comments "
    "feedback hint hints answer answers accepted aliases solution solutions explanation rationale reasoning steps cot "
    "thought thinking analysis proof derivation decomposition equation formula annotated annotation annotations "
    "annotator validator gold golden truth target targets expected reference references label labels output outputs "
    "response responses completion completions generation generations prediction chosen rejected messages "
    "conversations test tests rubric criteria reward verification verifier checker kwargs hidden private secret "
    "original scores justification".split()
)
# These are as often what the question is about, as in `source_text` and `additional_info`, so they are no asides.
MATERIAL = re.compile(
    rf"(?:source|original|reference)_(?:text|code|{'|'.join(sorted(PASSAGES))})|(?:additional|background)_info"
)
# Beside a list named `answers`, such a column says which of them is right.
PICKS = re.compile(r"label|(?:correct|right|gold)(?:_\w+)?|answer_(?:index|idx)")
REPLIES = ("completion", "response", "output")
# Where a row may keep how its task is solved. Any but the first has to hold a tool call to be read so.
TRANSCRIPTS = ("transcript", "messages", "conversations", "conversation", *REPLIES)
# Beside a transcript, the first of these that a row has describes the tools. OpenAI's older files have the second.
TOOLS = ("tools", "functions")
MEDIA = frozenset("image images img picture figure diagram audio video".split())


_SLOT = re.compile(r"\{([^{}]+)\}")
_LETTERS = re.compile(r"\(?(?:[A-J]{1,5}|[a-j])(?:$|[.),:])")
_REPLY_LABEL = re.compile(r"[ #*]*(?:A|Answer|Response|Output|Assistant|Solution)\**:", re.IGNORECASE)
_PLACE = re.compile(r"-1|\d{1,2}|[A-J]")
# Arguments open with a value, and have no run of bare words.
_SENTENCE = re.compile(r"""(?!['"\[({])[^'"]*[^\W\d]+ [^\W\d]+ [^\W\d]+|[^\W\d]+'s """)


def header_score(mapping: Mapping[str, str], cells: Sequence[str]) -> int:
    """How many of the cells name a part of a task."""
    given = [name for text in mapping.values() for name in (*_SLOT.findall(text), text, text.partition(".")[0])]
    names = {plain_name(cell) for cell in cells if len(cell) < 200}
    return len(names & (KNOWN_NAMES | set(map(plain_name, given))))


def how_to_map(part: str, column: str) -> str:
    return f"Choose with {mapping_of(part, column)}."


def mapping_of(part: str, column: str) -> str:
    """What to write, in a source and on the command line."""
    if re.fullmatch(r"[\w.]+", column):
        return f"`columns: {{{part}: {column}}}` in the source, or `--column {part}={column}`"
    return f"""`columns: {{{part}: "{column}"}}` in the source, or `--column '{part}={column}'`"""


class ColumnLayout:
    """Which columns hold each part of a task, in rows like `row`. `shown` are those that `prompt.question` names."""

    def __init__(self, row: Mapping[str, Any], mapping: Mapping[str, str], shown: Sequence[str] = ()) -> None:
        self.columns = columns = tuple(row)
        self._names = {plain_name(column): column for column in columns}
        if len(self._names) < len(columns):
            raise RowError(f"two columns have the same name, but for case or spacing: {', '.join(columns)}.")
        unused = {plain_name(name) for name in mapping.get("unused", "").split(",") if name.strip()}
        self.unused = {self._names[name] for name in unused & self._names.keys()}
        # A column's name, and then the keys inside it.
        self._paths: dict[str, list[str]] = {}
        self._templates: dict[str, str] = {}
        self._slots: dict[str, list[str]] = {}
        # Parts that several columns hold, with a value from each.
        self._lists: dict[str, list[list[str]]] = {}
        # Other columns that could hold a part: as likely as the chosen one, or for a row whose cell is empty.
        self._rivals: list[tuple[str, str]] = []
        self._other_answers: list[str] = []
        self._may_be_feedback = False
        self._reply: str | None = None
        # Those that some row has taken its answer from after all.
        self._stood_in: set[str] = set()

        self._follow_mapping(mapping)
        for part in USUAL_NAMES:
            if not self.has(part):
                self._find_usual(part)
        # A question that a mapping joins is whole.
        self._may_be_code = not (TEST_COLUMNS.isdisjoint(self._free()) or self.is_template("question"))
        is_code = row_tests(row) is not None
        if is_code:
            self._find_code_parts()
        for part in NAME_WORDS:
            # Beside tests, `solutions` is a list of programs.
            if not self.has(part) and not (is_code and part == "answer"):
                self._find_by_words(part)
        self._find_picked_answers(row, mapping)
        self._find_options(row)
        free = self._free()
        self._transcripts = [] if self.has("transcript") else [free[name] for name in TRANSCRIPTS if name in free]
        self._find_context(row, mapping, shown)
        self._find_feedback(mapping)
        self._direct = [(part, path[0]) for part, path in self._paths.items() if len(path) == 1]
        self._nested = [(part, path) for part, path in self._paths.items() if len(path) > 1]
        extras = (self._nested, self._templates, self._lists, self._rivals, self._other_answers, self._may_be_feedback)
        self._is_simple = not (any(extras) or self._transcripts or self._may_be_code)

    def has(self, part: str) -> bool:
        return part in self._paths or part in self._templates or part in self._lists

    def column_of(self, part: str) -> str:
        """The one column that holds a part, as a mapping would name it, or else empty text."""
        return ".".join(self._paths.get(part, ()))

    def columns_of(self, part: str) -> list[str]:
        return [path[0] for path in self._lists.get(part, ())]

    def is_template(self, part: str) -> bool:
        return part in self._templates

    @property
    def used(self) -> set[str]:
        """The columns that are read whole."""
        return {path[0] for path in self._all_paths() if len(path) == 1}

    @property
    def with_tools(self) -> str | None:
        columns = (self._names[name] for name in TOOLS if name in self._names)
        return next((column for column in columns if column not in self.unused), None)

    @property
    def with_transcripts(self) -> set[str]:
        """The columns, apart from the question's and the answer's, that a transcript has been read from."""
        return {*self._paths.get("transcript", ())[:1], *self._stood_in.intersection(self._transcripts)}

    @property
    def left_out(self) -> list[str]:
        """The columns of which nothing is read, unless the mapping says so itself."""
        read = {path[0] for path in self._all_paths()} | {column for _, column in self._rivals}
        return [column for column in self.columns if column not in read | self.unused | self._stood_in]

    def lack_of(self, part: str) -> str:
        if self.columns[:1] == ("column_1",):
            return (
                f"the file has no header, so its columns are named column_1 to {self.columns[-1]}. "
                f"Add a first row such as `question,answer`. Or name each part with {mapping_of(part, 'column_1')}."
            )
        return (
            f"no column is the {part}. The columns are: {', '.join(self.columns)}. {how_to_map(part, 'NAME')} "
            'A mapping such as "{first} {second}" joins several. If the file has no header, add one.'
        )

    def parts(self, row: Mapping[str, Any]) -> dict[str, Any]:
        found = {part: row[column] for part, column in self._direct}
        if self._is_simple:
            return found
        for part, path in self._nested:
            found[part] = follow(row, path)
        for part, template in self._templates.items():
            found[part] = _SLOT.sub(lambda slot: as_passage(follow(row, self._slots[slot[1]])), template)
        for part, paths in self._lists.items():
            found[part] = [follow(row, path) for path in paths]
        for part, column in self._rivals:
            found[part] = self._settle(part, found[part], column, row[column], found.get("answer"))
        for column in self._other_answers:
            if found["answer"] is None or (found["answer"] == "" and "choices" in found):
                found["answer"] = row[column]
                self._stood_in.add(column)
        if self._may_be_feedback and as_text(found["answer"]).lower() in ("true", "false"):
            found["is_good"] = as_text(found["answer"]).lower() == "true"
            if self._reply:
                found["reply"] = row[self._reply]
                self._stood_in.add(self._reply)
        for column in self._transcripts:
            if is_transcript(row[column], needs_calls=plain_name(column) != "transcript"):
                found["transcript"] = row[column]
                self._stood_in.add(column)
                break
        if self._may_be_code:
            complete_code_parts(found, row)
        return found

    def _all_paths(self) -> list[list[str]]:
        return [*self._paths.values(), *self._slots.values(), *(path for each in self._lists.values() for path in each)]

    def _free(self) -> dict[str, str]:
        """By their plain names, the columns that hold no part yet."""
        taken = self.used | self.unused | {column for _, column in self._rivals}
        return {name: column for name, column in self._names.items() if column not in taken}

    def _follow_mapping(self, mapping: Mapping[str, str]) -> None:
        for role, given in mapping.items():
            part = "answer" if role.startswith("answer") else role
            slots = _SLOT.findall(given)
            if part == "unused":
                continue
            if part == "context" or (part == "choices" and len(slots) > 1):
                self._lists[part] = [self._path_of(name) for name in slots or [given]]
            elif slots:
                self._templates[part] = given
                self._slots |= {slot: self._path_of(slot) for slot in slots}
            else:
                self._paths[part] = self._path_of(given)

    def _path_of(self, given: str) -> list[str]:
        first, *inner = [given] if plain_name(given) in self._names else given.split(".")
        if plain_name(first) not in self._names:
            raise RowError(f"there is no column '{first}'. {suggest(first, self._names.values())}")
        return [self._names[plain_name(first)], *inner]

    def _find_usual(self, part: str) -> None:
        free = self._free()
        ranks = [[free[name] for name in rank.split() if name in free] for rank in USUAL_NAMES[part]]
        ranks = [rank for rank in ranks if rank]
        if not ranks:
            return
        first, *rivals = ranks[0]
        self._paths[part] = [first]
        self._rivals += [(part, column) for column in rivals]
        if part == "answer":
            self._other_answers = [rank[0] for rank in ranks[1:] if plain_name(rank[0]) != "reward_model"]
            if plain_name(first) == "reward_model":
                self._paths[part] = [first, "ground_truth"]

    def _find_code_parts(self) -> None:
        """Find the question and the reference under names that mean those only beside tests."""
        for part, names in {"question": ("description",), "answer": REFERENCE_COLUMNS}.items():
            free = self._free()
            found = [free[name] for name in names if name in free]
            if found and not self.has(part):
                self._paths[part] = found[:1]

    def _find_by_words(self, part: str) -> None:
        main, others = (set(words.split()) for words in NAME_WORDS[part])
        found = []
        for name, column in self._free().items():
            # A first letter may only say the value's type, as in `sQuestion`.
            words = set(re.sub(r"^[a-z]_", "", name).split("_"))
            if words & main and words <= main | others:
                found.append(column)
        # An option's text is never in doubt, as its number may be.
        found = [column for column in found if not re.search(r"index|idx|num", plain_name(column))] or found
        if len(found) == 1:
            self._paths[part] = found

    def _find_picked_answers(self, row: Mapping[str, Any], mapping: Mapping[str, str]) -> None:
        """Take a list named `answers` for options, and not for right answers, if another column picks one of them."""
        answers = self._names.get("answers")
        if answers is None or answers in self.unused or self.has("choices") or len(listed(row[answers])) < 2:
            return
        if any(role.startswith("answer") and plain_name(given) == "answers" for role, given in mapping.items()):
            return
        if self.column_of("answer") == answers:
            picks = [column for name, column in self._free().items() if PICKS.fullmatch(name)]
        else:
            picks = [self.column_of("answer")]
        for column in picks:
            pick = as_text(row.get(column))
            # An answer that is in the list may be the first of several right ones.
            if _PLACE.fullmatch(pick) and (self.column_of("answer") == answers or pick not in listed(row[answers])):
                self._paths |= {"choices": [answers], "answer": [column]}
                self._other_answers = []
                return

    def _find_options(self, row: Mapping[str, Any]) -> None:
        """Find options that have a column each, or else wrong answers that stand beside the right one."""
        if self.has("choices"):
            return
        for stem, columns in column_series(self._free()).items():
            *qualifiers, noun = stem.split("_")
            is_other = not {*ASIDES, "wrong", "incorrect", "correct"}.isdisjoint(set(qualifiers) - {"answer"})
            if noun in OPTION_STEMS and not is_other and (stem or self._are_chosen_among(columns, row)):
                self._lists["choices"] = [[column] for column in columns]
                return
        wrong = [[column] for name, column in self._free().items() if WRONG_OPTIONS.fullmatch(name)]
        if wrong and self.has("answer"):
            self._lists["wrong_options"] = wrong

    def _are_chosen_among(self, columns: Sequence[str], row: Mapping[str, Any]) -> bool:
        """Whether columns that are named only A, B and so on hold options, and not the terms of a sum."""
        question, answer = (as_text(row.get(self.column_of(part))) for part in ("question", "answer"))
        texts = [as_text(row[column]) for column in columns]
        if _LETTERS.match(answer):
            return True
        are_two_numbers = len(texts) == 2 and all(text.lstrip("-").replace(".", "").isdecimal() for text in texts)
        if are_two_numbers or all(text in question for text in texts):
            return False
        places = [str(place) for place in range(-1, len(texts) + 1)]
        return answer in (*texts, *places) or (not answer and len(texts) > 2)

    def _find_context(self, row: Mapping[str, Any], mapping: Mapping[str, str], shown: Sequence[str]) -> None:
        """Find the columns that go with the question. A mapping that joins columns is whole, and gets none unasked."""
        free = self._free()
        if "context" not in mapping and not self.is_template("question"):
            asked = plain_name(self.column_of("question"))
            passages = [column for name, column in free.items() if _names_a_passage(name)]
            # Beside its arguments, code is the task. Beside a question, it may be the solution.
            if asked == "input" and "code" in free and not _SENTENCE.match(as_text(row[self._names["input"]])):
                passages.append(free["code"])
            if passages:
                self._lists["context"] = [[column] for column in passages]
            if asked == "instruction" and "input" in free:
                self._paths["input"] = [free["input"]]
        # A column that only the prompt shows still tells one task from another.
        for name in shown:
            free = self._free()
            if plain_name(name) in free or plain_name(name.partition(".")[0]) in free:
                self._lists.setdefault("context", []).append(self._path_of(name))

    def _find_feedback(self, mapping: Mapping[str, str]) -> None:
        """Note a `label` that may say whether the reply beside it is good, as in KTO's data."""
        if plain_name(self.column_of("answer")) != "label" or any(role.startswith("answer") for role in mapping):
            return
        free = self._free()
        self._may_be_feedback = True
        self._reply = next((free[name] for name in REPLIES if name in free), None)

    def _settle(self, part: str, value: Any, rival: str, other: Any, answer: Any) -> Any:
        """Of two columns that could hold a part, the value that holds all of the other, unless it adds the answer."""
        first, second = _words(value), _words(other)
        if first == second or not second:
            return value
        if not first:
            return other
        if part == "question" and second in first:
            return other if _adds_answer(value, first.rpartition(second)[2], answer) else value
        if part == "question" and first in second:
            return value if _adds_answer(other, second.rpartition(first)[2], answer) else other
        column = self.column_of(part)
        joined = f""" To ask both, map it to "{{{column}}} {{{rival}}}".""" if part == "question" else ""
        raise RowError(f"both '{column}' and '{rival}' could be the {part}. {how_to_map(part, column)}{joined}")


def _names_a_passage(name: str) -> bool:
    *qualifiers, noun = re.sub(r"_?\d+$", "", name).split("_")
    # Any other kind of sentence, such as a corrected one, is more likely an answer.
    if noun == "sentence":
        return qualifiers in ([], ["input"])
    return name in OTHER_PASSAGES or (noun in PASSAGES and ASIDES.isdisjoint(qualifiers))


def _adds_answer(cell: Any, ending: str, answer: Any) -> bool:
    """Whether a text goes on from its question to the reply, as one for fine-tuning does. Messages keep that apart."""
    label = _REPLY_LABEL.match(ending)
    if not (label and isinstance(structure_in(cell), str)):
        return False
    reply, wanted = ending[label.end() :], _words(answer)
    return bool(wanted) and reply.rstrip(".").endswith(wanted.rstrip(".")) and not re.search(r"\bB[.:)] ", reply)


def _words(value: Any) -> str:
    """A cell's text, or that of its messages, whatever its spacing."""
    turns = structure_in(value)
    if isinstance(turns, list) and all(isinstance(turn, dict) and "content" in turn for turn in turns):
        value = " ".join(as_text(turn["content"]) for turn in turns)
    return " ".join(as_text(value).split())


def column_series(columns: Mapping[str, str]) -> dict[str, list[str]]:
    """By their stem, the columns that count from A, 0 or 1 without a gap. `columns` are by their plain names."""
    by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    for name, column in columns.items():
        if match := NUMBERED.fullmatch(name):
            by_stem[match[1]][match[2]] = column
    series: dict[str, list[str]] = {}
    for stem, marked in by_stem.items():
        for marks in (string.ascii_lowercase, map(str, range(26)), map(str, range(1, 27))):
            run = [marked[mark] for mark in itertools.takewhile(marked.__contains__, marks)]
            if len(run) > 1:
                series.setdefault(stem, run)
    return series
