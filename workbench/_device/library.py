"""The hand-written C, in pieces, of which a model's source gets only those that it needs."""

import re
from functools import cache
from pathlib import Path

FILES = ("common.c", "matrix.c", "convolution.c", "pool.c", "values.c", "floats.c", "table.c")
_DEFINITIONS = re.compile(
    r"^#define (\w+)|^\} (\w+);|^enum \{ (\w+)|^(?:KERNEL|INLINE|static|typedef) [\w *]*?(\w+)\(", re.MULTILINE
)


def words_of(code: str) -> set[str]:
    """The names in some C, outside its strings and comments, and other than those of fields."""
    return set(re.findall(r"\w+", re.sub(r'"(\\.|[^"\\])*"|/\*.*?\*/|->\w+', "", code, flags=re.DOTALL)))


@cache
def _pieces() -> list[tuple[str, set[str], set[str]]]:
    """Each one's text, what it defines and what it names. A piece comes after all that it names."""
    folder = Path(__file__).with_name("kernels")
    texts = [text.strip() for name in FILES for text in (folder / name).read_text(encoding="utf-8").split("\n\n\n")]
    return [(text, {"".join(found) for found in _DEFINITIONS.findall(text)}, words_of(text)) for text in texts]


def pieces_for(names: set[str]) -> list[str]:
    needed = set(names)
    chosen = []
    for text, defined, named in reversed(_pieces()):
        if defined & needed:
            chosen.append(text)
            needed |= named
    return chosen[::-1]
