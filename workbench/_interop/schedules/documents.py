"""Reads a small JSON or YAML document as people save it."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 16 * 2**20
_MAX_YAML_VALUES = 100_000  # PyYAML is slow, and aliases of aliases grow without bound


def read_config(path: str | os.PathLike[str]) -> Any:
    """The document in a JSON or YAML file. A file with neither suffix is JSON if it begins as JSON does."""
    file = Path(path).expanduser()
    with file.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    _check_size(content, str(path))
    # Everything that we read from a config is ASCII, so a stray byte in some title need not stop us.
    text = content.decode(json.detect_encoding(content), errors="replace")
    suffix = file.suffix.lower()
    is_json = suffix == ".json" or (suffix not in (".yaml", ".yml") and text.lstrip().startswith(("{", "[")))
    return (parse_json if is_json else parse_yaml)(text, str(path))


def _check_size(content: bytes | str, source: str) -> None:
    if len(content) > MAX_BYTES:
        raise ValueError(f"{source} is larger than {MAX_BYTES // 2**20} MiB, the limit for a config")


@contextmanager
def _parse_errors(source: str) -> Iterator[None]:
    """Turn the parsers' errors into a ValueError that names the source."""
    try:
        yield
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos : error.pos + 20]) if error.pos < len(error.doc) else "the end of the text"
        raise ValueError(f"{source} is not valid JSON: {error.msg} on line {error.lineno}, at {found}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{source} is not valid YAML: {error}") from None
    except RecursionError:
        raise ValueError(f"{source} is nested too deeply to be a config") from None
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def parse_json(text: str, source: str) -> Any:
    with _parse_errors(source):
        return json.loads(text, object_pairs_hook=_without_conflicts)


def parse_yaml(text: str, source: str) -> Any:
    """The document in a YAML text, or a list of them if it has several."""
    _check_size(text, source)
    with _parse_errors(source):
        documents = list(yaml.load_all(text, _Loader))
    return documents[0] if len(documents) == 1 else documents


def _without_conflicts(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if entries.setdefault(key, value) is not value and entries[key] != value:
            raise ValueError(f"{key!r} is given twice, as {entries[key]!r:.40} and {value!r:.40}")
    return entries


class _Loader(yaml.SafeLoader):
    """Builds only plain values, and only so many, counting each as often as an alias repeats it."""

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._count = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        before = self._count
        node = super().compose_node(parent, index)
        if is_alias and node not in self._sizes:
            raise ValueError("an alias stands inside the value that it names")
        self._count += self._sizes[node] if is_alias else 1
        self._sizes[node] = self._count - before
        if self._count > _MAX_YAML_VALUES:
            raise ValueError(f"it has over {_MAX_YAML_VALUES:,} values, the limit for YAML")
        if isinstance(node, yaml.MappingNode) and not is_alias:
            pairs = ((_describe(key), _describe(value)) for key, value in node.value)
            _without_conflicts((key, value) for key, value in pairs if key != "<<")
        return node


def _describe(node: yaml.Node) -> str:
    return str(node.value) if isinstance(node, yaml.ScalarNode) else f"the value on line {node.start_mark.line + 1}"


# PyYAML follows YAML 1.1, in which 5e-1 is text. In YAML 1.2, as in JSON, it is a number.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
