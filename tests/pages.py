"""Runs the code in the docs' pages."""

import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

import patchlens
from patchlens.cli import app
from patchlens.testing import save_tiny_model
from support import ROOT

WORDS = "When Mary and John left, gave a pen to Germany China Iran Iraq Berlin Beijing Tehran Baghdad city"


def blocks(page):
    return re.findall(r'```(\w+)(?: title="(.*?)")?\n(.*?)```', (ROOT / page).read_text(), re.DOTALL)


def run_page(page, models):
    names, results = {}, []
    for language, title, code in blocks(page):
        for real, tiny in models.items():
            code = code.replace(real, tiny)
        if title:
            Path(title).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "sql":
            results.append(patchlens.sql(code))
        elif language == "toml":
            Path("grid.toml").write_text(code)
            results.append(patchlens.study("grid.toml"))
        else:
            results += [
                CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False) for line in code.splitlines()
            ]
            assert all(getattr(result, "exit_code", 0) == 0 for result in results)
    return results


def stand_ins(tmp_path_factory):
    """A tiny model's folder for each real model that the docs name."""
    text = " ".join([WORDS, *(f"{e.prompt} {e.corrupt_prompt}" for e in patchlens.Registry().task("ioi").examples())])
    names = "openai-community/gpt2", "EleutherAI/pythia-70m"
    return {name: save_tiny_model(tmp_path_factory.mktemp("docs"), text=text, seed=i) for i, name in enumerate(names)}
