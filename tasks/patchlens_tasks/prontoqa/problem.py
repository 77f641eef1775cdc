"""A problem as text, and the subtasks that its chain of thought holds."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from patchlens import Example, PatchlensError, Span
from patchlens_tasks.prontoqa import words

_SENTENCE = re.compile(
    r"(?:(?:Each|Every|All) )?(?P<subject>[^.]+?) (?:is|are) (?:not )?(?:an? )?(?P<predicate>[^.]+)\."
)


@dataclass(frozen=True)
class Problem:
    facts: tuple[str, ...]
    query: str  # The statement to judge.
    chain: tuple[str, ...]  # The fact about the person, then a rule and what follows from it, in turn.
    verdict: bool
    shots: tuple["Problem", ...] = ()

    @property
    def hops(self) -> int:
        return len(self.chain) // 2

    @property
    def question(self) -> str:
        return (
            f"### Input:\n{' '.join(self.facts)} True or false: "
            f"{self.query} Let us think step by step.\n### Response:\n"
        )

    @property
    def response(self) -> str:
        return f"{' '.join(self.chain)} {self.verdict}"


def sentences(text: str) -> tuple[str, ...]:
    return tuple(" ".join(part.split()) for part in re.findall(r"[^.\s][^.]*\.", text))


def parse(sentence: str) -> re.Match[str]:
    if not (match := _SENTENCE.fullmatch(sentence)):
        raise PatchlensError(f"{sentence!r} is not of the form 'X is Y.' or 'Xs are Ys.'")
    return match


def stem(word: str) -> str:
    return words.singular(word.lower())


@lru_cache(maxsize=8)
def lay_out(shots: tuple[Problem, ...]) -> tuple[str, dict[str, Span]]:
    """The text of the shots, with a span for each."""
    text, spans = "", {}
    for number, shot in enumerate(shots):
        start, text = len(text), text + shot.question + shot.response + "\n"
        spans[f"shot{number}"] = start, len(text)
    return text, spans


def locate(parts: Sequence[str], start: int) -> list[dict[str, Span]]:
    """Where the subject and predicate of each sentence lie, if the sentences are joined by spaces from `start` on."""
    places = []
    for sentence in parts:
        match = parse(sentence)
        places.append({role: (start + match.start(role), start + match.end(role)) for role in ("subject", "predicate")})
        start += len(sentence) + 1
    return places


def subtasks(problem: Problem, name: str, number: int, nouns: list[str]) -> Iterator[Example]:
    """One example for the subject and one for the predicate of each sentence of the chain."""
    before, shot_spans = lay_out(problem.shots)
    opening = before + problem.question
    text = opening + problem.response
    in_question = locate(problem.facts, opening.index("\n", len(before)) + 1)
    in_chain = locate(problem.chain, len(opening))
    meanings = [[stem(text[slice(*span)]) for span in place.values()] for place in (*in_question, *in_chain)]
    used = {word for meaning in meanings for word in meaning} | {stem(parse(problem.query)["predicate"])}
    for step, place in enumerate(in_chain):
        for role, (start, end) in place.items():
            is_derived = step > 0 and step % 2 == 0
            kind = "decision" if role == "subject" else "induction" if is_derived else "copy"
            prompt, answer = text[:start].rstrip(" "), text[start:end]
            spans: dict[str, Span | list[Span]] = {
                **shot_spans,
                "few_shot": (0, len(before)),
                "question": (len(before), len(opening)),
                "generated": (len(opening), len(prompt)),
            }
            # A derived sentence takes its name from the first fact, and its predicate from the rule before it.
            copied = step if not is_derived else 0 if role == "subject" else step - 1
            if (meaning := meanings[len(in_question) + copied]) not in meanings[: len(in_question)]:
                raise PatchlensError(f"The chain uses {problem.chain[copied]!r}, which is not among the facts.")
            spans["source"] = in_question[meanings.index(meaning)][role]
            if kind == "induction":
                rule = in_chain[step - 1]
                spans |= {"B1": in_chain[step - 2]["predicate"], "B2": rule["subject"], "C": rule["predicate"]}

            is_name = role == "subject" and step % 2 == 0
            is_adjective = role == "predicate" and step >= len(in_chain) - 2
            written = [answer] if is_name else words.forms(answer if is_adjective else stem(answer))
            pattern = "|".join(map(re.escape, sorted({*written, answer}, key=len, reverse=True)))
            found = [match.span() for match in re.finditer(rf"\b(?:{pattern})\b", prompt, 0 if is_name else re.I)]
            spans["answer"] = [span for span in found if span[0] >= len(before)]
            spans["answer_in_shots"] = [span for span in found if span[0] < len(before)]
            pool = words.NAMES if is_name else words.ADJECTIVES if is_adjective else nouns
            others = [
                word for word in pool[number % len(pool) :] + pool[: number % len(pool)] if stem(word) not in used
            ]
            if " a " in prompt or " an " in prompt:  # The article stays as it is.
                others.sort(key=lambda word: words.starts_with_vowel(word) != words.starts_with_vowel(answer))
            seen = {answer, *(prompt[slice(*span)] for span in found)}
            swaps = [{form: word if is_name else _inflect(word, form) for form in sorted(seen)} for word in others]

            index = 2 * step + (role == "predicate")
            tags = {"subtask": index, "kind": kind, "problem": number, "hops": problem.hops, "verdict": problem.verdict}
            completion = problem.response if index == 0 else None
            yield Example(
                f"{name}/{index}",
                prompt,
                answer,
                spans=spans,
                swaps=swaps,
                subset=str(index),
                problem=name,
                tags=tags,
                completion=completion,
                separator=text[len(prompt) : start],
                first_token_only=True,
            )


def _inflect(word: str, like: str) -> str:
    word = words.plural(word) if stem(like) != like.lower() else word
    return words.capital(word) if like[0].isupper() else word
