"""Give an exported model the prompt and the decoding that it was scored with, and find out how far that holds."""

import json
import logging
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

from transformers import GenerationConfig

from verigrad.envs.episodes.worlds import describe
from verigrad.envs.rewards.judge import Judge
from verigrad.loop.runtime import Stages
from verigrad.model.chat_template import QUESTION, template_of
from verigrad.model.renderer import Renderer, around_question, own_system
from verigrad.text.evaluation.scores import accuracy, paired_gain
from verigrad.text.plain_chat import (
    as_chat,
    beginning_of,
    carried_wording,
    chat_ids,
    chat_text,
    has_columns,
    how_to_ask,
    template_for,
)
from verigrad.text.question_form import question_forms
from verigrad.text.runtime import TextRuntime
from verigrad.text.trained_adapter import TrainedAdapter
from verigrad.types import Message, Row, Task
from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)


class ExportedPrompt:
    def __init__(self, adapter: TrainedAdapter, tokenizer: Any, end_token_ids: frozenset[int]) -> None:
        self._adapter, self._config, self._tokenizer = adapter, adapter.config, tokenizer
        self._end_token_ids = sorted(end_token_ids)
        try:
            self.tools: list[dict[str, Any]] | None = describe(self._config).tools
        except InputError as error:
            logger.warning("The model card has no prompt, since the tools cannot be listed: %s", error)
            self.tools = None
        self.renderer = Renderer(self._config, adapter.shown_examples, tokenizer, None, tools=self.tools or ())
        self._holdout = adapter.split("holdout")
        self._tasks = self._holdout.to_pylist()
        forms = question_forms(adapter)
        self._wording = carried_wording(forms)
        self.how_to_ask = how_to_ask(self._config, forms)
        self.template = template_for(self._config, self.renderer, self._tasks, self._wording)
        # The task that the model card shows, which is not of the hold-out, since the card may be published.
        self.sample = adapter.split("validation").to_pylist()[0]

    def plain_chat(self, task: Task) -> list[Message]:
        return as_chat(self._config, task, self._wording, whole=False)

    @cached_property
    def _plain_prompts(self) -> Mapping[str, tuple[int, ...]]:
        return {task["id"]: chat_ids(self._tokenizer, self.template, self.plain_chat(task)) for task in self._tasks}

    @cached_property
    def shortfall(self) -> str | None:
        """Why a plain message does not give the scored prompt, or None if it does on every task of the hold-out."""
        config, tasks, renderer = self._config, self._tasks, self.renderer
        if self.tools is None:
            return "its tools could not be listed"
        try:
            if all(self._plain_prompts[task["id"]] == renderer.prompt_ids(task) for task in tasks):
                return None
        except InputError as error:
            return str(error)
        causes = {
            "each source has its own solved examples": len({str(renderer.solved_examples(t)) for t in tasks}) > 1,
            "the question template has columns": has_columns(config, tasks),
            "the tasks have different system messages": len(set(map(own_system, tasks))) > 1,
            "the tasks begin the model's reply for it": any(around_question(task)[1] for task in tasks),
            "the prompts list tools": any(map(renderer.tools_of, tasks)),
        }
        found = " and ".join(cause for cause, applies in causes.items() if applies)
        return (
            found or "a chat template cannot write all of it, such as an example's thoughts or a token's name as text"
        )

    def score_plain_messages(self, stages: Stages) -> Row:
        """The hold-out's accuracy with the prompts that the exported template makes, and its change from the run's."""
        config, prompts = self._adapter.pinned(), self._plain_prompts
        with closing(TextRuntime(config, stages)) as runtime:
            runtime.judge = Judge.of(config, self._tasks)
            logger.info("Scoring plain messages on %d hold-out tasks.", len(self._tasks))
            answers = stages.evaluate(runtime.prompting(prompts), 0, self._holdout, "scored", 0).to_pylist()
        return accuracy(answers) | {"change": paired_gain(self._adapter.stored_answers("holdout"), answers)}

    @cached_property
    def needed_stop(self) -> list[str]:
        """The stop texts, unless every scored answer ended without one. With any, `generate` wants a tokenizer."""
        stored = self._adapter.stored_answers("holdout")
        is_needed = not stored or self._config.has_turns or any(row["stop_reason"] == "stop_text" for row in stored)
        return self._stop if is_needed else []

    @property
    def _stop(self) -> list[str]:
        # No one but verigrad's sampler lets a stop text pass inside a thought.
        return [] if template_of(self._tokenizer).marks else list(self.renderer.limits.stop)

    def generation_config(self, base: GenerationConfig) -> GenerationConfig:
        """Without the base's temperature and penalties, which no score was measured with."""
        limits = self.renderer.limits
        return GenerationConfig(
            # Servers ignore `do_sample: false`. This is greedy everywhere.
            do_sample=True,
            top_k=1,
            max_new_tokens=limits.max_new_tokens,
            min_new_tokens=limits.min_new_tokens or None,
            stop_strings=self.needed_stop or None,
            eos_token_id=self._end_token_ids or None,
            bos_token_id=base.bos_token_id,
            pad_token_id=base.pad_token_id,
        )

    def modelfile(self) -> str:
        """Ollama runs Go's templates and not Jinja's, so it gets the scored prompt as text around one question."""
        text = chat_text(self._tokenizer, self.template, [{"role": "user", "content": QUESTION}])
        # Ollama's tokenizer adds these itself.
        pieces = text.removeprefix(beginning_of(self._tokenizer)).split(QUESTION)
        # JSON's strings are Go's too, and never have three quotes in a row.
        template = "{{ .Prompt }}".join(f"{{{{ {json.dumps(each, ensure_ascii=False)} }}}}" for each in pieces)
        # A Modelfile has no escapes.
        stops = [stop for stop in (*template_of(self._tokenizer).turn_end_names, *self._stop) if '"' not in stop]
        lines = [
            "FROM ./model.gguf",
            f'TEMPLATE """{template}{{{{ .Response }}}}"""',
            "PARAMETER temperature 0",
            "PARAMETER repeat_penalty 1",
            f"PARAMETER num_predict {self.renderer.limits.max_new_tokens}",
            *(f'PARAMETER stop """{stop}"""' for stop in stops),
        ]
        return "\n".join(lines) + "\n"
