"""The docs' code runs, on a tiny model in place of the real ones."""

import re
import shutil

import pytest

import patchlens
from pages import blocks, run_page, stand_ins
from patchlens.host.reference import reference
from support import ROOT


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return stand_ins(tmp_path_factory)


@pytest.mark.parametrize("page", ["tutorial", "usage", "files", "models"])
def test_pages(page, models):
    shutil.copytree(ROOT / "examples", "examples")
    assert run_page(f"docs/{page}.md", models)
    assert set(patchlens.runs()["status"]) == {"done"}


@pytest.mark.hub
def test_cookbook():
    frames = run_page("docs/sql.md", {'"n": 16': '"n": 4', ">= 16": ">= 4"})
    assert len(frames) == 10 and all(frame.height for frame in frames)
    assert frames[4]["correlation"].item() > 0.7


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
