"""Which installed font can draw a character that matplotlib's own lacks."""

from functools import cache

from matplotlib import font_manager
from matplotlib.font_manager import FontProperties

_REGULAR = 400


def can_draw(character: str) -> bool:
    return _is_in_default_font(character) or _family_with(character) is not None


def fallbacks_for(text: str) -> list[str]:
    """The font families that a text needs besides the default one."""
    families = (_family_with(c) for c in text if c.isprintable() and not _is_in_default_font(c))
    return [family for family in dict.fromkeys(families) if family]


def is_truetype(family: str) -> bool:
    """Whether a font has TrueType outlines. The other kind, PostScript's, has version 0.5 of the table `maxp`."""
    font = font_manager.get_font(font_manager.findfont(FontProperties(family=[family])))
    table = font.get_sfnt_table("maxp")
    return table is not None and table["version"][0] >= 1


def _is_in_default_font(character: str) -> bool:
    return character.isascii() or ord(character) in _code_points(font_manager.findfont(FontProperties()))


@cache
def _family_with(character: str) -> str | None:
    # The Last Resort font has a glyph for everything: the box that is to be avoided.
    fonts = [
        font
        for font in font_manager.fontManager.ttflist
        if font.style == "normal" and font.weight == _REGULAR and not font.name.startswith("Last Resort")
    ]
    fonts.sort(key=lambda font: ("Sans" not in font.name, font.name))
    families = [font.name for font in fonts if ord(character) in _code_points(font.fname)]
    return next(filter(is_truetype, families), families[0]) if families else None


@cache
def _code_points(path: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(path).get_charmap())
    except OSError:  # Matplotlib's list of fonts is kept on disk, and may name one that has been removed.
        return frozenset()
