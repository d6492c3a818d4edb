"""A Sphinx extension that shows the API as users see it: with no private parameter, module path or type alias."""

import inspect
import re
import sys
import typing
from typing import Any

from docutils import nodes
from numpy.typing import ArrayLike
from sphinx.application import Sphinx
from sphinx.domains.python import PyObject, PythonDomain
from sphinx.util.inspect import stringify_signature
from sphinx.util.typing import stringify_annotation

_AFTER_NAPOLEON = 600


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("autodoc-skip-member", _skip_inherited)
    app.connect("autodoc-process-signature", _public_signature)
    app.connect("autodoc-process-docstring", _add_types, priority=_AFTER_NAPOLEON)
    for kind in ("class", "method", "property", "attribute"):
        app.add_directive_to_domain("py", kind, _without_private_module(PythonDomain.directives[kind]), override=True)
    return {"parallel_read_safe": True}


def _skip_inherited(app: Sphinx, what: str, name: str, member: Any, skip: bool, options: Any) -> bool | None:
    """Leave out what a class inherits from the standard library, or from a public class such as `Layer`."""
    page = app.env.current_document
    module = sys.modules[page.autodoc_module]
    owner = getattr(module, page.autodoc_class)
    definer = next((base for base in owner.__mro__ if name in vars(base)), None)
    if definer is None:
        return None
    if not definer.__module__.startswith("workbench."):
        return True
    public_bases = [base for base in owner.__mro__[1:] if base.__name__ in getattr(module, "__all__", ())]
    inherited = [inspect.getdoc(getattr(base, name)) for base in public_bases if hasattr(base, name)]
    return True if inspect.getdoc(getattr(owner, name)) in inherited else None


def _public_signature(
    app: Sphinx, what: str, name: str, thing: Any, options: Any, signature: str | None, returns: str | None
) -> tuple[str, str | None] | None:
    """The public parameters with their defaults, and the type of the result."""
    is_class = what in ("class", "exception")
    if not signature or (is_class and signature == "()"):
        return None
    whole = inspect.signature(thing)
    public = [it for it in whole.parameters.values() if it.name != "self" and not it.name.startswith("_")]
    parameters = stringify_signature(whole.replace(parameters=public), show_annotation=False)
    return parameters, None if is_class else _type_text(whole.return_annotation, thing)


def _add_types(app: Sphinx, what: str, name: str, thing: Any, options: Any, lines: list[str]) -> None:
    """Give a property, and each parameter that the docstring describes, the type from its annotation."""
    if what == "property":
        getter = thing.fget if isinstance(thing, property) else thing.func
        lines += ["", f":type: {_type_text(inspect.signature(getter).return_annotation, getter)}"]
        return
    typed = []
    for line in lines:
        if found := re.match(r":param ([\\*]*(\w+)):", line):
            parameter = inspect.signature(thing).parameters.get(found[2])
            if parameter and parameter.annotation is not parameter.empty:
                typed.append(f":type {found[1]}: {_type_text(parameter.annotation, thing)}")
        typed.append(line)
    lines[:] = typed


def _type_text(annotation: Any, owner: Any) -> str:
    """The annotation with short names, and with this package's type aliases written out."""
    names = vars(sys.modules[owner.__module__])

    def written_out(word: re.Match[str]) -> str:
        alias = names.get(word[0])
        is_alias = typing.get_origin(alias) is not None and word[0] != "NDArray"
        return stringify_annotation(alias) if is_alias else word[0]

    text = re.sub(r"(?<![.\w])\w+", written_out, stringify_annotation(annotation))
    text = text.replace(stringify_annotation(ArrayLike), "ArrayLike")
    text = re.sub(r"(?:\w+\.)+(?=\w)", lambda path: path[0] if path[0].startswith("torch.") else "", text)
    return re.sub(r"ndarray\[tuple\[\w+, \.\.\.\], dtype\[(\w+)\]\]", r"NDArray[\1]", text)


def _without_private_module(directive: type[PyObject]) -> type[PyObject]:
    """Make a directive name a class that cannot be imported, such as the result of `shrink`, without its module."""

    class Public(directive):
        def run(self) -> list[nodes.Node]:
            if "._" in self.options.get("module", ""):
                self.options["module"] = ""
            return super().run()

    return Public
