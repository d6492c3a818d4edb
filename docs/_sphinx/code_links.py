"""A Sphinx extension that links code such as `wb.shrink` or `Run.save` to the reference, on every page."""

import re
from collections import defaultdict

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.nodes import make_refnode

_NO_LINKS_WITHIN = (nodes.reference, nodes.title, addnodes.desc_signature, addnodes.download_reference)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-resolved", _link_code)
    return {"parallel_read_safe": True}


def _link_code(app: Sphinx, doctree: nodes.document, page: str) -> None:
    objects = app.env.domains.python_domain.objects
    meanings = defaultdict(list)
    for path, entry in objects.items():
        if not entry.aliased:
            for spelling in _spellings(path, entry.objtype):
                meanings[spelling].append(entry)
    for code in list(doctree.findall(nodes.literal)):
        entries = meanings.get(re.sub(r"\(.*\)$", "", code.astext()), [])
        if len(entries) == 1 and not _is_within(code, _NO_LINKS_WITHIN):
            target = entries[0]
            code.replace_self(make_refnode(app.builder, page, target.docname, target.node_id, code.deepcopy()))


def _spellings(path: str, kind: str) -> set[str]:
    """The ways to write a name. A plain word such as `search` is not one, because it may mean something else."""
    *owners, name = path.split(".")
    if kind not in ("class", "exception", "function"):
        return {f"{owners[-1]}.{name}", f"wb.{owners[-1]}.{name}"}
    short = path.removeprefix("workbench.")
    return {path, f"wb.{short}"} | {spelling for spelling in (short, name) if not re.fullmatch("[a-z]+", spelling)}


def _is_within(node: nodes.Node, kinds: tuple[type, ...]) -> bool:
    return node.parent is not None and (isinstance(node.parent, kinds) or _is_within(node.parent, kinds))
