"""Tokenize a prompt so that only the chat template's own text becomes control tokens."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# A noncharacter, which no text has. It stands inside the name of a control token that is to stay text.
_GUARD = "\ufdd0"


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group, which matches the longest of the texts."""
    longest_first = sorted(set(texts), key=lambda text: (-len(text), text))
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class ControlTokens:
    """Text from outside goes through `escape`, then through the template, and the result through `encode`."""

    def __init__(self, tokenizer: Any, ids: Mapping[str, int]) -> None:
        """`ids` has each control token by its name."""
        self._tokenizer, self.ids = tokenizer, ids
        self._names = any_of(name for name in ids if len(name) > 1)
        # Any text may have a character that the vocabulary lacks.
        self._forbidden = set(ids.values()) - {tokenizer.unk_token_id}

    def escape(self, value: Any) -> Any:
        """Guard the names of control tokens in a text, or in all the texts of a list or a mapping."""
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.escape, value))
        # Names may overlap, and one pass finds only the first of those.
        while isinstance(value, str) and self._names.search(value):
            value = self._names.sub(lambda name: name[0][0] + _GUARD + name[0][1:], value)
        return value

    def split(self, text: str) -> list[str]:
        """A text in pieces, of which every second is the name of a control token."""
        return self._names.split(text)

    def encode(self, text: str) -> list[int]:
        """The tokenizer's own ids for a text in which nothing is guarded. It adds no token of its own."""
        ids: list[int] = []
        unguarded = ""
        for piece in self.split(text):
            if _GUARD in piece:
                ids += self._tokenize(unguarded) + self.encode_as_text(piece.replace(_GUARD, ""))
                unguarded = ""
            else:
                unguarded += piece
        return ids + self._tokenize(unguarded)

    def encode_as_text(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The ids of a text, with no control token for any part of it."""
        ids = self._tokenize(text, split_special_tokens=True, add_special_tokens=add_special_tokens)
        if not self._names.search(text) or self._forbidden.isdisjoint(self._tokenize(text, split_special_tokens=True)):
            return ids
        # The tokenizer splits only those that it calls special, and DeepSeek's roles are not.
        first, *rest = self.escape(text).split(_GUARD)
        ids = self._tokenize(first, add_special_tokens=add_special_tokens)
        return ids + [token for piece in rest for token in self._tokenize(piece)]

    def _tokenize(self, text: str, *, add_special_tokens: bool = False, **options: bool) -> list[int]:
        # Or transformers warns of errors to come for a text that is too long, which no caller gives the model.
        return list(self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False, **options)["input_ids"])
