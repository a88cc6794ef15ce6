"""Tell an unedited class of Pointcept from all others.

A fingerprint covers the class's syntax, and that of every global name that it uses, through all of
Pointcept's files. Comments, docstrings, layout and the rest of those files do not count. A function
or a class that was swapped at run time changes it.
"""

import ast
import copy
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_pointattn.compat.pointcept import _known

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef)
_REGISTRY = "pointcept.utils.registry"  # It only builds things, and we have changed it ourselves.


class _Binding(NamedTuple):
    """What a file says of one global name."""

    text: str
    uses: frozenset[str]
    makers: list[Any]  # its definitions and imports


def _text(node: Any) -> str:
    """Do ``ast.dump`` without docstrings, alike in every version of Python."""
    if isinstance(node, list):
        return ",".join(filter(None, map(_text, node)))
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return f"f({_text([x for x in node.values if getattr(x, 'value', None) != ''])})"
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if not isinstance(node, ast.AST):
        return "" if node is None else str(node)
    fields = ((name, _text(value)) for name, value in ast.iter_fields(node))
    return f"{type(node).__name__}({' '.join(f'{name}={x}' for name, x in fields if x)})"


def _names_in(node: ast.AST) -> frozenset[str]:
    return frozenset(x.id for x in ast.walk(node) if isinstance(x, ast.Name))


def _statements(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Yield the global names that a part of a file binds or changes, each with its statement."""
    if isinstance(node, _DEFINITIONS):
        yield node.name, node
    elif isinstance(node, (ast.Import, ast.ImportFrom)):
        for alias in node.names:
            alone = copy.copy(node)
            alone.names = [alias]
            yield alias.asname or alias.name.partition(".")[0], alone
    elif isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign)):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield from ((name, node) for name in _names_in(target))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _statements(child)


@cache
def _file(path: str) -> dict[str, list[ast.AST]]:
    statements: dict[str, list[ast.AST]] = {}
    for name, statement in _statements(ast.parse("".join(linecache.getlines(path)))):
        statements.setdefault(name, []).append(statement)
    return statements


@cache
def _binding(path: str, name: str) -> _Binding:
    statements = _file(path).get(name, [])
    uses = frozenset(x for node in statements for x in _names_in(node) if x in _file(path))
    makers = [x for x in statements if isinstance(x, (*_DEFINITIONS, ast.Import, ast.ImportFrom))]
    return _Binding(_text(statements), uses, makers)


def _is_code(value: Any) -> bool:
    return isinstance(value, type) or inspect.isfunction(value)


def _is_as_written(value: Any, node: Any, path: str) -> bool:
    """Tell whether a name's value is still what this definition or import gave it."""
    if isinstance(node, ast.Import):
        name = node.names[0].name
        name = name if node.names[0].asname else name.partition(".")[0]
        return value is None or value is sys.modules.get(name)  # None, if it is optional
    if isinstance(node, ast.ImportFrom):
        home = None if node.level else sys.modules.get(node.module or "")
        meant = getattr(home, node.names[0].name, None)
        # Pointcept's own code is followed to its home anyway.
        return value is meant or not (_is_code(meant) or inspect.ismodule(meant))
    if isinstance(node, ast.ClassDef):
        written = {x.name: x for x in node.body if isinstance(x, _DEFINITIONS)}
        if not (isinstance(value, type) and value.__name__ == node.name):
            return False
        added = [
            x for name, x in vars(value).items() if name not in written and name[:5] != "__ann"
        ]
        return not any(map(inspect.isroutine, added)) and all(
            _is_as_written(vars(value).get(name), x, path) for name, x in written.items()
        )
    value = value.__wrapped__ if hasattr(value, "cache_info") else getattr(value, "__func__", value)
    while hasattr(value, "__wrapped__") and inspect.isfunction(value):
        if not Path(value.__code__.co_filename).is_relative_to(Path(torch.__file__).parent):
            return False
        value = vars(value)["__wrapped__"]
    code, first = getattr(value, "__code__", None), [*node.decorator_list, node][0]
    return code is not None and (code.co_filename, code.co_firstlineno) == (path, first.lineno)


def code_of(kind: type) -> dict[tuple[str, str], str]:
    """Return the syntax of a class and of all that it uses, by module and name."""
    wanted, texts = [(kind.__module__, kind.__name__)], {}
    for module, name in wanted:
        if (module, name) in texts:
            continue
        names = getattr(sys.modules.get(module), "__dict__", {})
        path = names.get("__file__") or ""
        value: Any = kind if (module, name) == wanted[0] else names.get(name)
        text, uses, makers = _binding(path, name)
        if makers and not any(_is_as_written(value, x, path) for x in makers):
            text = "swapped"
        texts[module, name] = text
        wanted += [(module, used) for used in uses]
        home = str(value.__module__) if _is_code(value) else ""
        if home.startswith("pointcept.") and home != _REGISTRY:
            wanted.append((home, value.__name__))
    return texts


def fingerprint(kind: type) -> str:
    """Return a digest of the code that a class runs."""
    return hashlib.sha256(ascii(sorted(code_of(kind).items())).encode()).hexdigest()[:12]


def is_known(kind: type, name: str | None = None) -> bool:
    """Tell whether a class is an unedited version of Pointcept's of this name, or of its own."""
    known = _known.FINGERPRINTS.get(name or kind.__name__, "").split()
    return bool(known) and fingerprint(kind) in known
