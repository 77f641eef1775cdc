"""Random problems."""

import random
from typing import Literal

from patchlens import Task, option
from patchlens_tasks.prontoqa import words
from patchlens_tasks.prontoqa.problem import Problem

MAX_SHOTS = 64


class Generator(Task):
    """The options that every task of generated problems has."""

    ontology: Literal["fictional", "false", "true"] = option(
        "fictional", "Invented nouns, real nouns in random relations, or real nouns in true ones."
    )
    hops: int = option(2, "Rules in each chain.", ge=1, le=5)
    distractors: int = option(0, "Facts in each question that its chain does not use.", ge=0, le=10)
    shot_distractors: int = option(2, "The same for each shot.", ge=0, le=10)
    negation: bool = option(False, "Let rules and queries say `not`.")
    articles: bool = option(False, "Write `Each tumpus is a wumpus`, not `Tumpus is wumpus`.")
    order: Literal["shuffled", "forward", "reversed"] = option("shuffled", "The order of the facts.")
    seed: int = option(0, "Seed of the problems and the shots.")

    def nouns(self) -> list[str]:
        return words.FICTIONAL if self.ontology == "fictional" else words.REAL

    def make_shots(self, count: int) -> tuple[Problem, ...]:
        return tuple(self.problem(f"shot {i}", self.shot_distractors, verdict=i % 2 == 0) for i in range(count))

    def rule(self, rng: random.Random, subject: str, predicate: str, is_noun: bool, negated: bool = False) -> str:
        if rng.random() < 0.5:
            return words.capital(
                f"{words.plural(subject)} are {'not ' * negated}{words.plural(predicate) if is_noun else predicate}."
            )
        opening = f"{rng.choice(['Each', 'Every'])} {subject}" if self.articles else words.capital(subject)
        return self._statement(opening, predicate, is_noun, negated)

    def _statement(self, subject: str, predicate: str, is_noun: bool, negated: bool = False) -> str:
        article = ("an " if words.starts_with_vowel(predicate) else "a ") * (is_noun and self.articles)
        return f"{subject} is {'not ' * negated}{article}{predicate}."

    def problem(self, key: object, distractors: int, verdict: bool | None = None) -> Problem:
        """The same key and options give the same problem."""
        rng = random.Random(f"{self.seed} {key}")
        name, negated = rng.choice(words.NAMES), self.negation and rng.random() < 0.5
        verdict = rng.random() < 0.5 if verdict is None else verdict
        if self.ontology == "true":
            links = rng.choice(words.TRUE_CHAINS)
            start = rng.randrange(len(links) - self.hops + 1)
            nouns = [noun for noun, _, _ in links[start : start + self.hops]]
            _, has, lacks = links[start + self.hops - 1]
            adjective, other = (lacks, has) if negated else (has, lacks)
            known = dict.fromkeys(link[:2] for chain in words.TRUE_CHAINS for link in chain)
            spare = [(noun, quality, False) for noun, quality in known if quality not in (has, lacks)]
            extra = rng.sample(spare, distractors)
        else:
            nouns = rng.sample(self.nouns(), self.hops + distractors)
            adjective, other, *adjectives = rng.sample(words.ADJECTIVES, 2 + distractors)
            extra = [
                (rng.choice(nouns[: self.hops]), *rng.choice([(noun, True), (quality, False)]))
                for noun, quality in zip(nouns[self.hops :], adjectives, strict=True)
            ]
        chain = [self._statement(name, nouns[0], True)]
        for hop in range(self.hops):
            link = (adjective, False, negated) if hop == self.hops - 1 else (nouns[hop + 1], True, False)
            chain += [self.rule(rng, nouns[hop], *link), self._statement(name, *link)]
        facts = [chain[0], *chain[1::2], *(self.rule(rng, *parts) for parts in extra)]
        if self.order == "shuffled":
            rng.shuffle(facts)
        query = chain[-1]
        if not verdict:  # Without negation, a false query asks about a quality that the chain does not reach.
            query = (
                self._statement(name, adjective, False, not negated)
                if self.negation
                else self._statement(name, other, False)
            )
        return Problem(tuple(facts[::-1] if self.order == "reversed" else facts), query, tuple(chain), verdict)
