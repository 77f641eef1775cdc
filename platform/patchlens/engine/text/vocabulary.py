"""A tokenizer as the engine uses it: text to tokens with their places, and tokens back to text."""

import re
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from patchlens.engine.text.prompts import Tokens
from patchlens.errors import PatchlensError


class Pieces(NamedTuple):
    """A text's tokens, with the characters at which each starts and ends."""

    tokens: Tokens
    starts: np.ndarray[Any, Any]
    ends: np.ndarray[Any, Any]


class Vocabulary:
    def __init__(self, tokenizer: Any, add_start_token: bool) -> None:
        self._tokenizer, self._add_start_token = tokenizer, add_start_token
        self.split = lru_cache(maxsize=64)(self._split)
        self.token_text = cache(self._token_text)

    def _split(self, text: str) -> Pieces:
        """The tokens of a text that starts a sequence."""
        encoded = self._encode(text, add_special_tokens=self._add_start_token)
        ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
        if all(is_added):
            raise PatchlensError(f"the tokenizer gives no token for {text!r:.60}.")
        start = int(len(ids) > 1 and is_added[0] and ids[0] == ids[1])  # The text brought its own start token.
        end = len(ids) - is_added[::-1].index(0)  # An end token would hide the prediction.
        starts, ends = np.array(encoded["offset_mapping"][start:end]).T
        return Pieces(tuple(ids[start:end]), starts, ends)

    def continuation(self, before: str, text: str) -> Tokens:
        """The tokens of `text` in the middle of a sequence, where none of them may reach back into `before`."""
        # Alone, a SentencePiece tokenizer would give it a leading space. So it follows what it does not merge with.
        for context in (before[-64:], "\n", "0", "a", "."):
            lead, joined = (self._plain(part) for part in (context, context + text))
            if joined[: len(lead)] == lead and len(joined) > len(lead):
                return joined[len(lead) :]
        raise PatchlensError(f"the tokenizer has no tokens for {text!r:.60} by itself.")

    def _plain(self, text: str) -> Tokens:
        return tuple(self._encode(text, add_special_tokens=False)["input_ids"])

    def _encode(self, text: str, add_special_tokens: bool) -> Any:
        if half := re.search("[\ud800-\udfff]", text):
            raise PatchlensError(f"its text holds half of a character, {half[0]!r}.")
        encoded = self._tokenizer(
            text,
            add_special_tokens=add_special_tokens,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
            return_attention_mask=False,
            verbose=False,
        )
        if self._unknown is not None and self._unknown in encoded["input_ids"]:
            for token, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
                if token == self._unknown and text[start:end].strip() not in ("", self._tokenizer.unk_token):
                    raise PatchlensError(f"the tokenizer has no token for {text[start:end]!r}.")
        return encoded

    @cached_property
    def _unknown(self) -> int | None:
        token: int | None = self._tokenizer.unk_token_id
        return token

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def decode_continuation(self, tokens: Iterable[int]) -> str:
        """The text of tokens in the middle of a sequence. At the start, SentencePiece drops a leading space."""
        lead, lead_text = self._lead
        return self.decode([*lead, *tokens]).removeprefix(lead_text)

    @cached_property
    def _lead(self) -> tuple[Tokens, str]:
        tokens = tuple(self._tokenizer("a", add_special_tokens=False)["input_ids"])
        return tokens, self.decode(tokens)

    def _token_text(self, token: int) -> str:
        """What one token adds to a text. Bytes that are only a part of a character are written as `\\xe4`."""
        name, text = self._tokenizer.convert_ids_to_tokens(token), self.decode_continuation([token])
        if name is None:  # Many models have more rows than their tokenizer has tokens.
            return f"<token {token}>"
        if "\ufffd" not in text:
            return text
        if byte := re.fullmatch(r"<0x(\w\w)>", name):
            return rf"\x{byte[1].lower()}"
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {letter: number for number, letter in bytes_to_unicode().items()}
        if not set(name) <= byte_of.keys():
            return text
        return bytes(byte_of[letter] for letter in name).decode(errors="backslashreplace")
