"""The ids between a model's turns, and the calls within them.

An episode's ids only grow. What the model sampled is never rendered again, so the ids that follow a turn come from
a short made-up conversation, in which a stand-in takes that turn's place.
"""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

from verigrad.config.text_settings import Prompt
from verigrad.model.chat_template import ANSWERED, ASKED, CONTENT, QUESTION, ChatTemplate
from verigrad.model.control_tokens import any_of
from verigrad.model.tool_calls import Tools
from verigrad.model.tool_forms import OwnForm, PlainForm, lists_tools, own_form_of
from verigrad.problems.verifiers.verdict import END_THINK, THINK, Answer
from verigrad.types import Completion, Message, ToolCall

logger = logging.getLogger(__name__)

# Enough tokens to hold whatever a turn's end may share with what follows it.
_TAIL = 16


class Turn(NamedTuple):
    """What the model wrote in one turn."""

    # All of it, with its thoughts between think tags.
    text: str
    # The same without its calls.
    content: str
    calls: list[ToolCall]


class _Gap(NamedTuple):
    """What a template writes between two of the model's turns."""

    # The text before the token that ends the turn, or all of it if there is no such token.
    lead: str
    # From that token on.
    ids: tuple[int, ...] = ()
    # Whether that token begins the next message, as GLM's does, so that no other end token can stand for it.
    opens_reply: bool = False


class Turns:
    """Reads and joins the turns of episodes, for one template and one pipeline's settings."""

    def __init__(self, template: ChatTemplate, prompt: Prompt, stop: Sequence[str]) -> None:
        self._template, self._stop = template, tuple(stop)
        self._options = template.control.escape(prompt.template_options)
        self.is_chat = prompt.chat and bool(template.source)
        self.plain = PlainForm(template, chat=self.is_chat)
        # The episodes of a group often get the same replies.
        self._gap = functools.lru_cache(maxsize=256)(self._render_gap)

    @functools.cached_property
    def form(self) -> OwnForm | PlainForm:
        return (_usable_form(self._template, self._stop) if self.is_chat else None) or self.plain

    def read(self, text: str, tools: Tools) -> Turn:
        # A model that has no marks for thoughts may have been asked to think between tags.
        answer = Answer.split(text) if text.lstrip().startswith(THINK) else self._template.split(text)
        calls, content, position = [], answer.thinking, 0
        for found in self.form.find(answer.text, tools):
            written = answer.text[found.start : found.end].strip() if found.call.fault else ""
            calls.append(found.call._replace(written=written))
            content += answer.text[position : found.start]
            position = found.end
        return Turn(text, (content + answer.text[position:]).strip() if calls else text, calls)

    def between(self, system: str | None, completion: Completion, replies: Sequence[Message]) -> list[int]:
        said = tuple((reply["role"], reply.get("name") or "", reply.get("content") or "") for reply in replies)
        gap = self._gap(system, said)
        has_ended = completion.stop_reason == "end_token"
        if has_ended and gap.ids:
            return list(gap.ids if gap.opens_reply and completion.ids[-1] != gap.ids[0] else gap.ids[1:])
        lead = gap.lead
        if lead and not has_ended:
            # A stop text such as a line break may be the start of what follows.
            tail = self._template.decode(completion.ids[-_TAIL:])[0]
            shared = next(size for size in range(min(len(lead), len(tail)), -1, -1) if tail.endswith(lead[:size]))
            lead = lead[shared:]
        return [*(self._template.strict.encode(lead) if lead else ()), *gap.ids]

    def _render_gap(self, system: str | None, said: tuple[tuple[str, str, str], ...]) -> _Gap:
        template = self._template
        replies = [{"role": role, "name": name, "content": template.strict.escape(text)} for role, name, text in said]
        names = [name or "unknown" for role, name, _ in said if role == "tool"]
        form = self.form if names else self.plain
        if not self.is_chat:
            shown = form.messages(replies, {})
            lines = [f"\n{m['content']}" if m["role"] == "tool" else f"\n\n{ASKED} {m['content']}" for m in shown]
            return _Gap(f"{''.join(lines)}\n{ANSWERED}")

        stand_in = form.stand_in(names) if isinstance(form, OwnForm) else {"role": "assistant", "content": CONTENT}
        # Some templates take a switch for thinking from the system message.
        messages = [{"role": "system", "content": template.control.escape(system)}] if system else []
        messages += form.messages([{"role": "user", "content": QUESTION}, stand_in, *replies], {})
        text = template.apply(messages, {**self._options, "add_generation_prompt": True}).partition(CONTENT)[2]
        if isinstance(form, OwnForm):
            lead, rest = form.before_end, text[text.index(form.end) :]
        elif end := any_of(template.turn_end_names).search(text):
            lead, rest = text[: end.start()], text[end.start() :]
        else:
            return _Gap(text)
        return _Gap(lead, tuple(template.strict.encode(rest)), not template.closes_turn(rest))

    def with_own_calls(self, before: Sequence[int], content: str, calls: Sequence[ToolCall], tools: Tools) -> list[int]:
        """The ids that the model would sample for a turn with calls in its own form, through the token that ends it."""
        template, form = self._template, self.form
        assert isinstance(form, OwnForm)
        answer = template.split(content)
        if not form.channel:
            ids = template.encode_reply(before, content + (form.after_content if answer.text else ""), chat=True)
        elif thoughts := "\n\n".join(filter(None, [answer.thoughts, answer.text])):
            # The calls' channel takes the place of the content's, so any content joins the thought.
            assert template.marks
            ids = template.encode_reply(before, f"{THINK}{thoughts}{END_THINK}", chat=True)
            ids = ids[: -len(template.control.encode(template.marks.instead))]
        else:
            ids = []
        return ids + template.strict.encode(form.write(calls, tools, self._options) + form.before_end + form.end)


@functools.lru_cache(maxsize=4)
def _usable_form(template: ChatTemplate, stop: tuple[str, ...]) -> OwnForm | None:
    """The model's own form, or None. Where its template has tools, this says why not, and only once."""
    form = own_form_of(template)
    cutting = [text for text in stop if form and text in form.sample.strip()[:-1]]
    if cutting:
        logger.warning(
            "sampler.stop has %r, which would cut off every tool call in the model's own form. Tools are shown in "
            "verigrad's plain form instead. Remove that stop text to use the model's own.",
            cutting[0],
        )
        return None
    if form is None and lists_tools(template):
        logger.warning(
            "The model's chat template has tools, but not calls and results that verigrad can read and write. "
            "Tools are shown in verigrad's plain form instead."
        )
    return form
