"""Copies the example notebooks, and the manual that they link to, into a user's folder."""

import posixpath
import re
from pathlib import Path

from workbench._bundled import bundled_folder

# A Markdown link to a file, which is to say with no scheme, and with or without an anchor.
_LINK = re.compile(r"\[(?P<text>[^][]*)\]\((?P<file>[\w./-]+\.\w+)(?P<anchor>#[^)\s]*)?\)")


def copy_notebooks(directory: Path) -> list[Path]:
    """Put each notebook and page that is not there yet into the directory, and return the paths of all of them.

    The notebooks come first, in order. JupyterLab opens nothing above its own folder, so the manual goes into
    `manual` beside them, and the links are changed to match.
    """
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"DIR ({directory}) must be a folder, but it is a file")
    root = bundled_folder("notebooks").parent
    places = _places(root)
    for name, place in places.items():
        content = (root / name).read_bytes()
        if name.endswith((".ipynb", ".md")):
            content = _relinked(content.decode(), name, places).encode()
        _write_if_new(directory / place, content)
    return [directory / place for place in places.values()]


def _places(root: Path) -> dict[str, str]:
    """For each file's path in the project, the path of its copy."""
    folders = {
        "notebooks/*.ipynb": "",
        "notebooks/*.tflite": "",  # A notebook opens that model.
        "docs/*.md": "manual/",
        "docs/images/*": "manual/images/",
    }
    return {
        path.relative_to(root).as_posix(): folder + path.name
        for pattern, folder in folders.items()
        for path in sorted(root.glob(pattern))
    }


def _relinked(text: str, name: str, places: dict[str, str]) -> str:
    """The text of the file `name`, with its links led to the copies. A link to anything else becomes plain text."""

    def replacement(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(name), link["file"]))
        if target not in places:
            return link["text"]
        path = posixpath.relpath(f"/{places[target]}", posixpath.dirname(f"/{places[name]}"))
        return f"[{link['text']}]({path}{link['anchor'] or ''})"

    return _LINK.sub(replacement, text)


def _write_if_new(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return
    except OSError:
        path.unlink(missing_ok=True)  # The next call would take half a notebook for the user's own work.
        raise
