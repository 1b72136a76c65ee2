"""The names that published data sets give their columns, as `plain_name` spells them."""

import re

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
MEDIA = frozenset("image images img picture figure diagram audio video".split())
