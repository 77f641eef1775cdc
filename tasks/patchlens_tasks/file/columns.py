"""Which of a file's columns is which of ours."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from patchlens import PatchlensError
from patchlens_tasks.file.record import Record, column_name

TEXTS = ("prompt", "corrupt_prompt", "answer", "wrong_answer")
PARTS = (*TEXTS, "answer_id", "wrong_answer_id", "separator", "id")
ENTITIES = ("entity", "entities")
GROUPS = ("subset", "problem", *ENTITIES, "split", "system")  # These are tags as well.
_SPAN = re.compile(r"(corrupt_)?span_.+")
# An answer is given as text or as a token id, so either column stands for both.
_TWINS = {
    "answer": "answer_id",
    "answer_id": "answer",
    "wrong_answer": "wrong_answer_id",
    "wrong_answer_id": "wrong_answer",
}

# Headers that can mean one thing only, and are read as it.
_SPELLINGS = {
    "corrupt_prompt": ("corrupted_prompt", "corrupt_prompts", "corrupted_prompts"),
    "answer": ("answers", "correct_answer", "correct_answers"),
    "wrong_answer": ("wrong_answers", "incorrect_answer", "incorrect_answers"),
}
# Headers that probably mean one of ours, but could be tags. The user is asked. They are matched without underscores.
_ID = "(token)?(id|idx|ids|index)"
_RIGHT = "(clean|correct|right|true|gold)(answer|token)s?|targettrue|answertext"
_WRONG = "(wrong|incorrect|false|corrupt|corrupted|patch|counterfactual)(answer|token)s?|targetfalse|wrong|incorrect"
_LIKELY = {
    "corrupt_prompt": "(corrupt|corrupted|counterfactual|patch)(prompt|text|input|prefix|sentence)s?|corrupt(ed)?",
    "answer": _RIGHT,
    "wrong_answer": _WRONG,
    "answer_id": f"({_RIGHT}|correct|answers?){_ID}",
    "wrong_answer_id": f"({_WRONG}){_ID}",
    "separator": "sep",
}
# Headers that often mean one of ours, and as often do not. They only fill out a message, the likeliest first.
_GUESSES = {
    "prompt": (
        "clean",
        "clean_prompt",
        "clean_prefix",
        "clean_text",
        "prompts",
        "text",
        "input",
        "sentence",
        "question",
    ),
    "answer": ("correct", "attribute", "target", "completion", "expected"),
    "wrong_answer": ("target_new",),
}
LIKE_PROMPT = frozenset(_GUESSES["prompt"])
KNOWN = frozenset((*PARTS, *GROUPS, *chain(*_SPELLINGS.values(), *_GUESSES.values())))  # Words that headers have.


def parse_mapping(value: object) -> object:
    """`ours:theirs,ours:theirs`, or a dict, as a dict of column names."""
    if isinstance(value, str):
        value = [pair for pair in value.split(",") if pair.strip()]
    if isinstance(value, list | tuple):
        pairs = [str(pair).partition(":")[::2] for pair in value]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        return value
    mapping: dict[str, str] = {}
    for ours, theirs in ((column_name(left), column_name(right)) for left, right in pairs):
        if not theirs or not _is_ours(ours):
            raise ValueError(
                f"write pairs such as prompt:clean, where the first is one of {', '.join(PARTS + GROUPS)}, span_NAME "
                "and corrupt_span_NAME, and the second is the file's column"
            )
        if ours in mapping:
            raise ValueError(f"{ours} is given twice")
        mapping[ours] = theirs
    return mapping


def _is_ours(name: str) -> bool:
    return name in PARTS or name in GROUPS or bool(_SPAN.fullmatch(name))


@dataclass(frozen=True)
class Layout:
    sources: dict[str, str]  # For each of our columns, the file's.
    tags: dict[str, str]  # For each tag, the file's column.


def lay_out(record: Record, mapping: Mapping[str, str], kept_tags: Collection[str]) -> Layout:
    """What each column is. One that looks like a column of ours which is missing stops the run."""
    columns = record.columns()
    free = [name for name in columns if name not in kept_tags and name not in mapping.values()]
    if "messages" in free:
        raise PatchlensError(
            "a column `messages` (a conversation) cannot be read. Give one turn as `prompt`, with `system` beside it "
            "if need be. To keep the column as a tag, add -T tags=messages"
        )
    sources = {
        name: name for name in free if name in record.fields and _is_ours(name) and _TWINS.get(name) not in mapping
    } | dict(mapping)
    for ours, spellings in _SPELLINGS.items():
        found = [name for name in free if name in spellings]
        if found and _is_missing(ours, sources):
            sources[ours] = found[0]
    _check_nothing_is_missed(columns, [name for name in free if name not in sources.values()], sources, mapping)

    used = {theirs for ours, theirs in sources.items() if ours in PARTS or _SPAN.fullmatch(theirs)}
    tags = {name: name for name in record.fields if name not in used or name in kept_tags}
    return Layout(sources, tags | {ours: sources[ours] for ours in GROUPS if ours in sources})


def _is_missing(ours: str, sources: Collection[str]) -> bool:
    return ours not in sources and _TWINS.get(ours) not in sources


def _check_nothing_is_missed(
    columns: Sequence[str], spare: list[str], sources: dict[str, str], mapping: Mapping[str, str]
) -> None:
    likely: dict[str, str] = {}
    for ours in (*PARTS, *GROUPS, *(f"corrupt_{name}" for name in sources if name.startswith("span_"))):
        found = [name for name in spare if _looks_like(name, ours) and name not in likely.values()]
        if found and _is_missing(ours, [*sources, *likely]):
            likely[ours] = found[0]
    if "prompt" in sources and not likely:
        return

    guessed: dict[str, str] = {}
    for ours, guesses in _GUESSES.items():
        found = [name for guess in guesses for name in spare if name == guess]
        # In an object, as in `rewrite.target_true.str`, the innermost text is the one to take.
        found += [name for name in reversed(spare) if "." in name and _is_nested(name, ours)]
        if found and _is_missing(ours, [*sources, *likely]):
            guessed[ours] = found[0]
    suggested = {**mapping, **likely, **guessed}
    if "prompt" not in sources:
        suggested = {"prompt": "NAME"} | suggested
    typed = "-T columns=" + shlex.quote(",".join(f"{ours}:{theirs}" for ours, theirs in suggested.items()))
    if "prompt" not in sources:
        raise PatchlensError(
            f"there is no header with a column `prompt`. The columns are: {listed(columns)}. "
            f"Say which is which, as in {typed}"
        )
    looks = ", and ".join(f"the column {theirs!r} looks like `{ours}`" for ours, theirs in likely.items())
    raise PatchlensError(
        f"{looks}. If so, give {typed} (or if not, -T tags={shlex.quote(','.join(likely.values()))} for plain tags)"
    )


def _is_nested(name: str, ours: str) -> bool:
    last = name.removesuffix(".str").rpartition(".")[2]
    return last == ours or last in _GUESSES[ours] or _looks_like(last, ours)


def _looks_like(name: str, ours: str) -> bool:
    if ours in ("id", "system") or "." in name or name.startswith("entity"):  # `entity_1` is no slip.
        return False
    name, plain = name.replace("_", ""), ours.replace("_", "")
    if ours.startswith("corrupt_span_"):
        return name.replace("corrupted", "corrupt") == plain
    return bool(re.fullmatch(_LIKELY.get(ours, plain), name) or _slips(name) & _slips(plain))


def _slips(word: str) -> set[str]:
    """A word, and the word less any one letter. Two words share one if a letter is added, lost, changed or moved."""
    return {word, *(word[:i] + word[i + 1 :] for i in range(len(word)))} if len(word) < 30 else {word}


def listed(columns: Sequence[str]) -> str:
    shown = [name[:60] if name.isprintable() else repr(name[:60]) for name in columns[:60]]
    return ", ".join(shown + ["..."] * (len(columns) > 60)) or "none"
