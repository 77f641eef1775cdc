"""A prompt as the user's turn of a chat."""

from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from patchlens.errors import PatchlensError

_MARK = "\ue000"  # A private-use character, which stands in for the prompt to show where the template puts it.


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def wrap(self, text: str, system: object) -> tuple[str, int]:
        """The text in the chat template, and how far that moved its characters."""
        if marker := next((marker for marker in self._markers if marker in text), None):
            raise PatchlensError(
                f"its prompt holds {marker!r}, so it seems to have the chat template already. Leave out -M chat=true."
            )
        system = None if system is None else str(system)
        wrapped, before = self._apply(text, system), self._apply(_MARK, system).rpartition(_MARK)[0]
        if system and system.strip() not in wrapped:
            raise PatchlensError("the chat template drops its system prompt. Put that text in the prompt.")
        for kept, trimmed in ((text, 0), (text.strip(), len(text) - len(text.lstrip()))):
            if wrapped.startswith(before + kept):
                return wrapped, len(before) - trimmed
        raise PatchlensError("the chat template rewrites its prompt, so its spans cannot be placed.")

    def _apply(self, text: str, system: str | None) -> str:
        turns = [{"role": "system", "content": system}] if system else []
        try:
            wrapped: str = self._tokenizer.apply_chat_template(
                [*turns, {"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise PatchlensError(f"the chat template refuses it: {error}.") from None
        return wrapped

    @cached_property
    def _markers(self) -> list[str]:
        """What shows that a text has the template: its special tokens, or all that it puts after the user's turn."""
        before, _, after = self._apply(_MARK, None).rpartition(_MARK)
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return [marker for marker in (*special, after.strip()) if marker and marker in before + after]
