"""The reference lists everything public, and each docstring gives the parameters, the result and the attributes."""

import dataclasses
import inspect
import pkgutil
import re
import sys
import textwrap
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import workbench as wb
from workbench._forking import cached_property

ROOT = Path(__file__).parents[2]
MODULES = [wb, wb.nn, wb.optim, wb.datasets, wb.interop]
REFERENCE = "\n".join(page.read_text(encoding="utf-8") for page in sorted((ROOT / "docs/reference").glob("*.rst")))
DIRECTIVES = re.findall(r"(?m)^\.\. auto(?:class|exception|function):: ([\w.]+)(\(\))?$", REFERENCE)
LISTED = {path: pkgutil.resolve_name(path) for path, _ in DIRECTIVES}
NOT_BUILT_BY_USERS = [LISTED[path] for path, hidden_signature in DIRECTIVES if hidden_signature]
CLASSES = [thing for thing in LISTED.values() if inspect.isclass(thing)]


def our_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("workbench")]


def getter_of(member):
    return member.func if isinstance(member, cached_property) else getattr(member, "fget", None)


def members_of(cls):
    """The public methods and properties that this package gives the class."""
    names = {name for base in our_bases(cls) for name in vars(base) if name == "__call__" or not name.startswith("_")}
    members = {name: getattr(cls, name) for name in sorted(names)}
    return {name: member for name, member in members.items() if inspect.isroutine(member) or getter_of(member)}


def public_things():
    """All that needs a docstring, by name. An inherited method comes once, with the first class that has it."""
    things = {thing: thing.__name__ for thing in LISTED.values()}
    for cls in CLASSES:
        for name, member in members_of(cls).items():
            things.setdefault(member, f"{cls.__name__}.{name}")
    return {name: thing for thing, name in things.items()}


THINGS = public_things()


def section(docstring, title):
    found = re.search(rf"(?m)^{title}:\n((?:(?: {{4}}.*)?(?:\n|\Z))+)", docstring)
    return textwrap.dedent(found[1]).strip() if found else ""


def entries(docstring, title):
    """The names that a section describes. Names that share a description have commas between them."""
    heads = re.findall(r"(?m)^([*\w]+(?:, \w+)*):\s+\S", section(docstring, title))
    return [name.lstrip("*") for head in heads for name in head.split(", ")]


def docstring_of(thing):
    if not inspect.isclass(thing):
        return inspect.getdoc(thing) or ""
    own = inspect.cleandoc(vars(thing).get("__doc__") or "")
    return "" if dataclasses.is_dataclass(thing) and own.startswith(f"{thing.__name__}(") else own


def attributes_of(cls):
    """The public fields, class variables and attributes set by `__init__` that have no docstring of their own."""
    names = set()
    source = ""
    for base in our_bases(cls):
        names |= {*vars(base), *inspect.get_annotations(base)}
        if "__init__" in vars(base) and not dataclasses.is_dataclass(base):
            names |= set(re.findall(r"self\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(base.__init__)))
        source += inspect.getsource(sys.modules[base.__module__])
    described = set(re.findall(r'(?m)^ +(?:self\.)?(\w+)(?:: | = ).*[^:\n]\n +"""', source))
    return {name for name in names - described - set(members_of(cls)) if not name.startswith("_")}


def faults_of(thing):
    docstring = docstring_of(thing)
    if not docstring:
        return ["it has no docstring"]
    faults = []
    described = entries(docstring, "Args")
    if thing in NOT_BUILT_BY_USERS:
        if described:
            faults.append("it has Args, but the reference hides its constructor")
    elif not getter_of(thing):
        signature = inspect.signature(thing)
        parameters = [name for name in signature.parameters if name != "self" and not name.startswith("_")]
        if sorted(described) != sorted(parameters):
            faults.append(f"Args has {described}, but the signature has {parameters}")
        gives_result = not inspect.isclass(thing) and signature.return_annotation not in (None, "None")
        if gives_result and not section(docstring, "Returns"):
            faults.append("it has no Returns")
    if inspect.isclass(thing):
        inherited = [docstring_of(base) for base in thing.__mro__ if base in CLASSES]
        known = {name for text in inherited for title in ("Args", "Attributes") for name in entries(text, title)}
        if missing := sorted(attributes_of(thing) - known):
            faults.append(f"neither Args nor Attributes has {missing}")
    return faults


@pytest.mark.parametrize("name", THINGS)
def test_a_docstring_gives_the_parameters_the_result_and_the_attributes(name):
    thing = THINGS[name]
    if faults := faults_of(thing):
        pytest.fail(f"{name} in {(getter_of(thing) or thing).__module__}: {'; '.join(faults)}", pytrace=False)


def test_a_docstring_that_disagrees_with_its_signature_is_found():
    def scale(values, *, factor=2, _cache=None) -> list:
        """Multiply the values.

        Args:
            values: The numbers. A second line
                with: a colon names no parameter.
            times: A parameter that has been renamed.
        """

    assert faults_of(scale) == [
        "Args has ['values', 'times'], but the signature has ['values', 'factor']",
        "it has no Returns",
    ]


def test_the_reference_lists_every_public_name_once():
    exports = [(module, name) for module in MODULES for name in module.__all__]
    public = [f"{module.__name__}.{name}" for module, name in exports if getattr(module, name) not in MODULES]
    assert sorted(path for path, _ in DIRECTIVES if "._" not in path) == sorted(public)


def classes_given_by(function):
    """The paths of this package's classes in a function's result, whose annotation may be text or use an alias."""
    result = str(inspect.signature(function).return_annotation)
    names = vars(sys.modules[function.__module__])
    meanings = [str(names[word]) for word in re.findall(r"\w+", result) if word[0].isupper() and word in names]
    return re.findall(r"workbench\.[\w.]+", " ".join([result, *meanings]))


def test_the_reference_lists_every_class_of_ours_that_is_given_back():
    functions = [getter_of(thing) or thing for thing in THINGS.values() if not inspect.isclass(thing)]
    given_back = {pkgutil.resolve_name(path) for function in functions for path in classes_given_by(function)}
    assert {"Shrunk", "Preview", "Run", "Encoder"} <= {cls.__name__ for cls in given_back}
    assert [cls for cls in given_back if cls not in CLASSES and not issubclass(cls, Figure)] == []
