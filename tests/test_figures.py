"""Labels can be read, and two methods that only count or decompose cope with odd input."""

import io
import warnings

import matplotlib
import polars as pl
import pytest

import patchlens
from patchlens import PatchlensError, fonts
from patchlens.figures import lines, new_figure, text
from patchlens.testing import ROWS, tiny_model


def drawn(*names):
    figure = new_figure()
    curves, bars = figure.subplots(2)
    frame = pl.DataFrame([{"x": x, "y": x + i, "name": name} for i, name in enumerate(names) for x in (0, 1)])
    lines(curves, frame, "x", "y", "name")
    bars.bar([text(name) for name in names], range(len(names)))
    return figure


def test_a_legend_shows_a_name_that_starts_with_an_underscore():
    legend = drawn("_ablated", "whole").axes[0].get_legend()
    assert [entry.get_text().strip("\u200b") for entry in legend.get_texts()] == ["_ablated", "whole"]


@pytest.mark.parametrize("kind", ["png", "pdf"])
def test_no_character_is_drawn_as_a_box(kind):
    script_g = "\u210a"  # Of the fonts that come with matplotlib, only a fallback has it.
    assert text(script_g) == script_g
    assert fonts.fallbacks_for(f"a{script_g}")
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Matplotlib warns of each glyph that it lacks.
        drawn("北京", "ไทย", script_g, "_é").savefig(io.BytesIO(), format=kind)


def test_a_character_that_no_font_has_is_spelled_out(monkeypatch):
    monkeypatch.setattr(fonts, "_family_with", lambda character: None)
    assert text("é北\n") == "é\\u5317\\n"


@pytest.mark.parametrize(
    ("kind", "wanted", "unwanted"), [("pdf", b"/FontFile2", b"/Type3"), ("ps", b"/FontType 42", b"/FontType 3")]
)
def test_fonts_are_embedded_as_truetype(kind, wanted, unwanted):
    drawn("a", "b").savefig(saved := io.BytesIO(), format=kind)
    assert wanted in saved.getvalue()
    assert unwanted not in saved.getvalue()
    assert matplotlib.rcParams[f"{kind}.fonttype"] == 3


def test_a_font_without_truetype_outlines_is_not_embedded_as_one(monkeypatch):
    figure = drawn("a", "\u210a")
    monkeypatch.setattr(fonts, "is_truetype", lambda family: False)
    figure.savefig(saved := io.BytesIO(), format="pdf")
    assert b"/FontFile2" not in saved.getvalue()


def test_the_figure_of_effects_says_when_there_is_no_gap(lab):
    figure = lab.run("patching", task=ROWS).plot()
    assert "no gap" in figure.get_supxlabel()


def test_a_tag_that_only_the_first_chunk_has_is_counted():
    rows = [{"prompt": str(i), "colour": "red" if i < 32 else None} for i in range(70)]
    run = patchlens.run("histogram", task=rows, params={"tags": "colour,colour"})
    assert run.headline().rows() == [("colour", "red", 32)]
    with pytest.raises(PatchlensError, match="no tag 'size'. They have: colour"):
        patchlens.run("histogram", task=rows, params={"tags": "size"})


def test_the_spectrum_of_a_diverged_weight_is_refused():
    raw = tiny_model()
    raw.get_input_embeddings().weight.data[500] = float("nan")
    with pytest.raises(PatchlensError, match="W_E holds values that are not finite"):
        patchlens.run("spectrum", raw)
