"""A module's digest is the same on every version of Python."""

from patchlens.host.identity.syntax import outline

# What the syntax trees of 3.11, 3.12 and 3.13 spell differently: empty fields, type parameters and f-strings.
SAMPLE = r'''
"""A docstring
    with an indent."""
import os.path as p
from . import a

@a.decorate()
class Kind(a.Base, flag=True):
    size: int = 0

    def run(self, x, /, *more, y=(), **rest) -> None:
        match x:
            case [0, *_] | {"k": None} | False:
                return u"\U0001fae8 é", b"\0", 1e999, 2j, ...
        yield f"{x!r:>{y}} {{a}}" "b" f"{x=}{y:.{x}f}{x:}", f"", lambda: [i async for i in x if not i]
'''.encode()


def test_the_digest_is_the_one_that_each_version_gave():
    assert outline(SAMPLE, False).digest == "e634e69ef2edd1451fb427a27bdbcc570fb702ce1c16e0fc9448dfd578303bca"


def test_only_comments_layout_and_figures_are_left_out():
    def digest(text):
        return outline(text.encode(), False).digest

    assert digest("x = [1, 'a']") == digest('x = [  # Note.\n 1, "a",\n]\ndef plot_x(): pass')
    texts = ["x = 0", "x = 0.0", "x = False", "x = ''", "x = None", "x = '0'", "x = a[0:]", "x = a[:0]", "del x", "x"]
    texts += ["def f():\n  def plot(): return 1", "def f():\n  def plot(): return 2", "f'{x}'", "f'{x!r}'", "f'{x} '"]
    assert len(set(map(digest, texts))) == len(texts)
