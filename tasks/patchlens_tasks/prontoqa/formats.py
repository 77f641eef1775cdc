"""Other people's PrOntoQA files: the upstream generator's, Logic-LM's, and a plain list."""

import re
from pathlib import Path
from typing import Any

from patchlens import PatchlensError
from patchlens_tasks.prontoqa.problem import Problem, parse, sentences
from patchlens_tasks.text import check_characters, json_values


def read_entries(path: Path) -> list[tuple[Any, Any]]:
    """Each problem as the file has it, with its key or number."""
    values = [value for _, value in json_values(path)]
    if len(values) == 1 and isinstance(values[0], list):
        return list(enumerate(values[0]))
    if len(values) == 1 and isinstance(values[0], dict) and not values[0].keys() & {"question", "test_example"}:
        return _in_order(values[0])
    return list(enumerate(values))


def read_problems(path: Path, entries: list[tuple[Any, Any]]) -> list[tuple[str, Problem]]:
    problems = []
    for key, entry in entries:
        try:
            check_characters(entry)
            problems.append((str(entry.get("id", key)), _problem(entry)))
        except KeyError as error:
            raise PatchlensError(f"{path}, entry {key}: the field {error} is missing or empty.") from None
        except (PatchlensError, TypeError, AttributeError, IndexError) as error:
            raise PatchlensError(f"{path}, entry {key} is no PrOntoQA problem: {error}") from None
    return problems


def _in_order(entries: dict[str, Any]) -> list[tuple[Any, Any]]:
    """example1, example2, ..., example10, however the file's keys were sorted."""
    return sorted(entries.items(), key=lambda pair: (len(pair[0]), pair[0]))


def _problem(entry: dict[str, Any], shots: tuple[Problem, ...] = ()) -> Problem:
    entry = {key: value for key, value in entry.items() if value not in (None, "")}
    if "test_example" in entry:
        given = tuple(_problem(shot) for key, shot in _in_order(entry) if key.startswith("in_context_example"))
        return _problem(entry["test_example"], given)
    if "explanation" in entry:
        options = {option[0]: option[2:] for option in entry["options"]}
        facts, query, chain = entry["context"], entry["question"], " ".join(entry["explanation"])
        verdict = options.get(entry["answer"], entry["answer"])
    elif "chain_of_thought" in entry:
        facts, query, chain, verdict = (
            entry["question"],
            entry["query"],
            " ".join(entry["chain_of_thought"]),
            entry["answer"],
        )
    else:
        ending = re.search(r"\b(true|false)\W*$", entry["answer"], re.IGNORECASE)
        facts, query, chain = entry["question"], entry["query"], entry["answer"][: ending and ending.start()]
        verdict = entry.get("label", ending[1]) if ending else entry["label"]
        if ending and _truth(ending[1]) != _truth(verdict):
            raise PatchlensError(f"its answer ends in {ending[1]}, but its label is {verdict}.")
    statement = sentences(re.split(r"[:?]", query)[-1].rstrip(". ") + ".")[:1]
    problem = Problem(sentences(facts.rstrip(". ") + "."), "".join(statement), sentences(chain), _truth(verdict), shots)
    for sentence in (*problem.facts, problem.query, *problem.chain):
        parse(sentence)
    if problem.hops < 1 or len(problem.chain) % 2 == 0:
        raise PatchlensError("its chain must be a fact, and then pairs of a rule and what follows from it.")
    return problem


def _truth(verdict: object) -> bool:
    word = str(verdict).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise PatchlensError(f"its verdict {verdict!r} is neither True nor False.")
    return word in ("true", "1")
