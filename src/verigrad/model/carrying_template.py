"""Write the chat template of an exported model, which turns a plain question into the prompt that was scored.

It is a preamble that rewrites `messages`, and then the model's own template. llama.cpp has its own Jinja engine, so
the preamble keeps to the plainest of the language. It never loops over a message's content, from which vLLM would
conclude that the template wants lists in place of text.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from verigrad.model.chat_template import ANSWERED, ASKED, OWN_TEMPLATE, TODAY, ChatTemplate
from verigrad.model.control_tokens import any_of
from verigrad.types import Message

# The escapes that every engine knows. Any other character stands for itself.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})

_SYSTEM = """\
{%- set verigrad = namespace(system=SYSTEM, chat=messages, place=-1) -%}
{%- if messages and messages[0]["role"] == "system" -%}
  {%- set verigrad.system = messages[:1] -%}
  {%- set verigrad.chat = messages[1:] -%}
{%- endif -%}
{%- for message in verigrad.chat -%}
  {%- if message["role"] == "user" and IS_QUESTION -%}
    {%- set verigrad.place = loop.index0 -%}
  {%- endif -%}
{%- endfor -%}
"""
_UNLESS_PROMPTED = """\
{#- A caller that sends the solved examples has written the whole prompt. -#}
{%- if verigrad.place >= 0 and not (verigrad.chat | length > 2 and verigrad.chat[0]["content"] in OPENINGS) -%}
  {%- set verigrad_text = verigrad.chat[verigrad.place]["content"] -%}
  {%- if verigrad_text is not string and verigrad_text and verigrad_text | length == 1 -%}
    {%- set verigrad_text = verigrad_text[0]["text"] -%}
  {%- endif -%}
  {%- if verigrad_text is string and not (IS_WRAPPED) -%}
    {%- if not (IS_WORDED) -%}
      {%- set verigrad_text = WORDED -%}
    {%- endif -%}
    {%- set verigrad_asked = [{"role": "user", "content": WRAPPED}] -%}
    {%- set verigrad.chat = verigrad.chat[:verigrad.place] + verigrad_asked + verigrad.chat[verigrad.place + 1:] -%}
  {%- endif -%}
  {%- set verigrad.chat = EXAMPLES + verigrad.chat -%}
{%- endif -%}
{%- set messages = verigrad.system + verigrad.chat -%}
"""
# As `ChatTemplate.encode_plain` writes it, for a model that was prompted without a chat template.
_AS_PLAIN_TEXT = """\
{{- BEGINNING -}}
{%- for message in verigrad.system -%}
  {{- message["content"] + "\\n\\n" -}}
{%- endfor -%}
{%- if verigrad.chat | length == 1 -%}
  {{- verigrad.chat[0]["content"] -}}
{%- else -%}
  {%- for message in verigrad.chat -%}
    {%- if message["role"] == "user" -%}
      {{- ("" if loop.first else "\\n\\n") + ASKED + message["content"] -}}
    {%- elif message["role"] == "assistant" -%}
      {{- ANSWERED + " " + (message["content"] or "") -}}
    {%- else -%}
      {{- "\\n" + (message["content"] or "") -}}
    {%- endif -%}
  {%- endfor -%}
  {{- ANSWERED if add_generation_prompt else "" -}}
{%- endif -%}
"""


@dataclass(frozen=True)
class Carried:
    """What a template adds to a caller's messages."""

    # A caller's own takes its place, as a task's does in training.
    system: str | None = None
    examples: Sequence[Message] = ()
    # The question template, cut wherever the question goes.
    around_question: Sequence[str] = ("", "")
    # What the source puts before and after a cell to make the question, such as the names of its classes.
    wording: Sequence[str] = ("", "")
    options: Mapping[str, Any] = field(default_factory=dict)
    # The first question of each set of solved examples that a caller may send itself.
    openings: Sequence[str] = ()
    # An episode's question is its first message. In any other chat it is the last.
    asks_first: bool = False


def carrying_template(template: ChatTemplate, carried: Carried, *, beginning: str | None) -> str:
    """The source of the template. For prompts of plain text, `beginning` is what the tokenizer puts before them."""
    before, *_, after = pieces = carried.around_question
    slots = {
        "SYSTEM": literal([{"role": "system", "content": carried.system}] if carried.system else []),
        "IS_QUESTION": "verigrad.place < 0" if carried.asks_first else "true",
        "OPENINGS": literal(carried.openings),
        # Without examples, only the question's own wording shows that a caller has filled the template in.
        "IS_WRAPPED": _is_between(before, after) if (before or after) and not carried.examples else "false",
        "IS_WORDED": _is_between(*carried.wording) if any(carried.wording) else "true",
        "WORDED": " + verigrad_text + ".join(map(literal, carried.wording)),
        "WRAPPED": " + verigrad_text + ".join(map(literal, pieces)),
        "EXAMPLES": literal(carried.examples),
        "BEGINNING": literal(beginning),
        "ASKED": literal(f"{ASKED} "),
        "ANSWERED": literal(f"\n{ANSWERED}"),
    }
    source = _SYSTEM + _UNLESS_PROMPTED + ("" if beginning is None else _AS_PLAIN_TEXT)
    # In one pass, so that a user's text is never searched for slots.
    source = any_of(slots).sub(lambda slot: slots[slot[0]], source)
    if beginning is not None:
        return source + OWN_TEMPLATE
    # Servers pass values of their own, such as today's date and `enable_thinking`.
    dates = {"date_string": f"{TODAY:%d %b %Y}"} if "date_string" in template.source else {}
    options = "".join(
        f"{{%- set {name} = {literal(value)} -%}}\n" for name, value in {**dates, **carried.options}.items()
    )
    return source + options + template.clock + OWN_TEMPLATE + template.source


def _is_between(before: str, after: str) -> str:
    return f"verigrad_text.startswith({literal(before)}) and verigrad_text.endswith({literal(after)})"


def literal(value: Any) -> str:
    """A JSON value as a Jinja expression."""
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, Mapping):
        # With spaces, since two closing braces may end an expression.
        return f"{{ {', '.join(f'{literal(key)}: {literal(each)}' for key, each in value.items())} }}"
    if isinstance(value, Sequence):
        return f"[{', '.join(map(literal, value))}]"
    return str(value).lower()
