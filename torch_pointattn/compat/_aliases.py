"""Serve the old import lines.

Once enabled, Python runs this file by its path as it starts. So it imports next to nothing, and
PyTorch is loaded only with the first old name.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "torch_pointattn.compat"

ALIASES = {
    "pointops": "pointops",
    "pointops2": "pointops2",
    "lib.pointops2.functions": "pointops2",
    "pointops2_cuda": "pointops2.pointops2_cuda",
    "sptr": "sptr",
    "third_party.SparseTransformer.sptr": "sptr",
    "apex.contrib.index_mul_2d": "index_mul_2d",
    "fused_index_mul_2d": "index_mul_2d.fused_index_mul_2d",
    "rel_pos_cuda": "rel_pos_cuda",
    "cuda_implementation": "rel_pos_cuda",
}

# The extension's own folder, whose __init__.py may ask for the binary.
_UNBUILT = "lib.pointops2"


def _is_ours(finder: object) -> bool:
    """Tell by an attribute, since this file may have been run twice."""
    return getattr(finder, "serves", None) == _PACKAGE


class _Finder:
    """Finds the aliases, and empty stand-ins for those of their parents that do not exist."""

    serves = _PACKAGE

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in ALIASES:
            return ModuleSpec(name, self, origin=f"{_PACKAGE}.{ALIASES[name]}")  # type: ignore[arg-type]
        if not any(alias.startswith(f"{name}.") for alias in ALIASES):
            return None
        others = (f for f in sys.meta_path if not _is_ours(f) and hasattr(f, "find_spec"))
        real = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if real is not None and name != _UNBUILT:
            return real
        stand_in = ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        stand_in.submodule_search_locations = list((real and real.submodule_search_locations) or ())
        return stand_in

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name not in ALIASES:
            return
        ours = import_module(f"{_PACKAGE}.{ALIASES[name]}").__name__
        # With the submodules in place, importing one does not replace a function of its name.
        for known in _family(ours):
            sys.modules[name + known.removeprefix(ours)] = sys.modules[known]


def _family(name: str) -> list[str]:
    return [known for known in list(sys.modules) if f"{known}.".startswith(f"{name}.")]


def install() -> None:
    """Make ``import pointops`` and the other old lines lead here, from now on and in this process.

    They then win over an installed extension, and over its source folder. All else of ``apex``
    and ``lib`` stays as it is. Calling this again changes nothing.
    """
    sys.meta_path[:] = [_Finder(), *(finder for finder in sys.meta_path if not _is_ours(finder))]
    for alias in ALIASES:
        if getattr(sys.modules.get(alias), "__name__", "").startswith(_PACKAGE):
            continue
        parent, _, child = alias.rpartition(".")
        for name in _family(alias):
            del sys.modules[name]
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
