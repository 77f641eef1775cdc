"""Tasks and their examples."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from patchlens.contracts.options import Plugin

Span = tuple[int, int]
Spans = Mapping[str, Span | Sequence[Span]]
# Text, a token id, or a list of those of which any one counts.
Answer = str | int | Sequence[str | int]


@dataclass(frozen=True)
class Example:
    """One prompt, as text or as token ids.

    A span is `(start, end)`, or a list of those, in characters for text and in tokens for ids. The corrupt prompt has
    the clean one's spans unless `corrupt_spans` is given. In place of a corrupt prompt, `swaps` offers replacements for
    the words in the span `answer`: the first that keeps the token count and changes the answer's first token is used.
    """

    id: str
    prompt: str | Sequence[int]
    answer: Answer | None = None
    wrong_answer: Answer | None = None
    corrupt_prompt: str | Sequence[int] | None = None
    spans: Spans = field(default_factory=dict)
    corrupt_spans: Spans | None = None
    swaps: Sequence[Mapping[str, str]] = ()
    subset: str | None = None  # The group that summaries keep apart, such as a subtask.
    problem: str | None = None  # Examples of one problem share a chunk, and a side of any split.
    entities: Sequence[str] = ()  # Names that must not be in both a probe's training and test data.
    split: str | None = None  # "train" or "test", if the task decides.
    tags: Mapping[str, Any] = field(default_factory=dict)  # To group by, and as targets for probes.
    completion: str | None = None  # The whole text that should follow, starting with the answer.
    separator: str | None = None  # What stands between prompt and answer. By default a space, where one belongs.
    first_token_only: bool = False  # The task is to predict the answer's first token, so accuracy asks for no more.
    token_texts: Mapping[int, str] = field(default_factory=dict)  # What ids spell. Another tokenizer is refused.


class Task(Plugin):
    """A source of examples. The same options give the same examples, in any process."""

    chunk_size: ClassVar[int] = 32

    @abstractmethod
    def examples(self) -> Iterable[Example]:
        """The examples, with those of one problem next to each other."""

    def reference(self) -> "Task":
        """The task over which means are taken for ablation, unless the user names another."""
        return self

    def dimensions(self) -> tuple[int, int, int] | None:
        """For training a model from scratch: the input vocabulary, the output vocabulary and the context length."""
        return None
