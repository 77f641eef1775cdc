"""The docs' code runs, on a tiny model in place of the real ones."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import patchlens
from patchlens.cli import app
from patchlens.host.reference import reference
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


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    text = " ".join([WORDS, *(f"{e.prompt} {e.corrupt_prompt}" for e in patchlens.Registry().task("ioi").examples())])
    names = "openai-community/gpt2", "EleutherAI/pythia-70m"
    return {name: save_tiny_model(tmp_path_factory.mktemp("docs"), text=text, seed=i) for i, name in enumerate(names)}


@pytest.mark.parametrize("page", ["tutorial", "usage", "models"])
def test_pages(page, models):
    shutil.copytree(ROOT / "examples", "examples")
    assert run_page(f"docs/{page}.md", models)
    assert set(patchlens.runs()["status"]) == {"done"}


@pytest.mark.hub
def test_cookbook():
    frames = run_page("docs/sql.md", {'"n": 16': '"n": 4', ">= 16": ">= 4"})
    assert len(frames) == 10 and all(frame.height for frame in frames)
    assert frames[4]["correlation"].item() > 0.7


def test_the_readmes_query_finds_the_studys_top_heads(tiny):
    params = {"against": "knockout", "positions": "last", "metric": "prob"}
    with patchlens.Lab(model=tiny) as lab:
        lab.study_name = "cot"
        run = lab.run("patching", task="prontoqa", task_options={"n": 2, "shots": 1}, params=params, step="decision")
    (query,) = re.findall(r'patchlens sql "(.*?)"', (ROOT / "README.md").read_text(), re.DOTALL)
    assert patchlens.sql(query)["effect"][0] == run.frame("patching_summary")["effect"].max()


def test_the_tutorials_method_is_the_example_and_short():
    (code,) = [code for _, title, code in blocks("docs/tutorial.md") if title]
    assert code == (ROOT / "examples/head_swap.py").read_text()
    assert len(code.splitlines()) <= 25


def test_the_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == reference(patchlens.Registry()), "Run `make docs`."


def test_every_public_name_is_in_the_docs():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in ROOT.glob("docs/*.md"))))
    assert not set(patchlens.__all__) - words


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
