"""What stands between a prompt and its answer, and where the joined text's tokens pass from one to the other."""

import re
import unicodedata

import numpy as np

from patchlens.engine.text.prompts import Tokens
from patchlens.engine.text.vocabulary import Vocabulary

_UNSPACED_SCRIPTS = ("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def brings_space(prompt: str, answer: str) -> bool:
    return prompt[-1:].isspace() or answer[:1].isspace()


def separator_between(prompt: str, answer: str, given: str | None) -> str:
    """The given separator, or a guess. A space is put in only where neither side brings white space."""
    if given not in (None, " "):
        return str(given)
    if brings_space(prompt, answer):
        return ""
    return given or ("" if _holds_on(prompt) or _leans_back(answer) or _is_dotted(prompt, answer) else " ")


def _holds_on(prompt: str) -> bool:
    """Whether the prompt ends in something that no space follows."""
    last, stands_alone = prompt[-1:] or " ", not prompt[-2:-1].strip()
    script = unicodedata.name(last, "")
    opens = unicodedata.category(last) in ("Ps", "Pi") or (last in "\"'$#@" and stands_alone)
    links = last in "-/_=" and prompt[-2:-1].isalnum()
    is_wide = unicodedata.east_asian_width(last) in "WF" and not script.startswith("HANGUL")
    return opens or links or is_wide or script.startswith(_UNSPACED_SCRIPTS)


def _leans_back(answer: str) -> bool:
    """Whether the answer begins with closing punctuation, or is the end of a contraction."""
    return bool(re.match(r"[.,;:!?%)\]}](?!\w)|['’](s|t|d|m|re|ve|ll)\b", answer))


def _is_dotted(prompt: str, answer: str) -> bool:
    """As in `os.path`. After a full stop that ends a sentence, a capital would follow."""
    return prompt[-1:] == "." and prompt[-2:-1].isalpha() and answer[:1].islower()


def divide(vocabulary: Vocabulary, prompt: str, answer: str) -> tuple[Tokens, Tokens]:
    """The tokens of `prompt + answer`, as the prompt's and the answer's.

    White space between them goes to the side on which the tokenizer puts it. But a token of bare spaces goes to the
    prompt, since the answer's first token would otherwise say nothing about the answer.
    """
    tokens, starts, ends = vocabulary.split(prompt + answer)
    prompt_end, answer_start = len(prompt.rstrip()), len(prompt + answer) - len(answer.lstrip())
    first_visible = int(np.argmax(ends > answer_start))
    if answer.isspace() or not first_visible or starts[first_visible] < prompt_end:
        # The tokenizer would merge the two, as with `un` and `happy`. No answer may change the prompt's own tokens.
        return vocabulary.split(prompt).tokens, vocabulary.continuation(prompt, answer)
    cut = int(np.count_nonzero(starts[:first_visible] < len(prompt)))
    while cut < first_visible and not vocabulary.token_text(tokens[cut]).strip(" "):
        cut += 1
    return tokens[: max(cut, 1)], tokens[max(cut, 1) :]
