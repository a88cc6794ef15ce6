"""A model of ours that computes with the layers and the parameters of Pointcept's.

Pointcept's module stays whole, and alone holds the state. So keys, their order, the initial values
and whatever a trainer does to them are its own. The twin has the same paths, and is bound anew
whenever anything in that module has changed. If it cannot follow a change, it steps aside.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_pointattn._torch_internals.modules import Snapshot, has_hooks, share_parts
from torch_pointattn.compat.pointcept._recognition import fingerprint
from torch_pointattn.compat.pointcept._takeover import UnservedError
from torch_pointattn.models import PointTransformerV3, from_pointcept
from torch_pointattn.models._ahead import ReplayedAhead
from torch_pointattn.nn import DropPath, PatchAttention, RotaryPositions

_FOLLOWED = ("training", "drop_prob", "shuffle_orders")  # settings that may change
_STOCK = ("torch.nn.modules.", "torch.nn.utils.parametriz", "peft.")
_LARGEST_FRAGMENT = 2**18  # in rows, that is replayed


class _Record(NamedTuple):
    """One of Pointcept's modules as it was built."""

    kind: type
    settings: dict[str, Any]
    children: dict[str, "_Record"]

    @staticmethod
    def of(module: nn.Module) -> "_Record":
        # Without FlashAttention, a layer keeps its last batch's patch size there.
        skipped = (*_FOLLOWED, "patch_size") if hasattr(module, "patch_size_max") else _FOLLOWED
        settings = {k: x for k, x in vars(module).items() if k[0] != "_" and k not in skipped}
        children = {name: _Record.of(child) for name, child in module.named_children()}
        return _Record(type(module), settings, children)


def unwrapped(module: Any) -> Any:
    """Look through what ``get_peft_model`` has put around a module."""
    is_wrapper = type(module).__module__ == "peft.peft_model"
    return module.get_base_model() if is_wrapper else module


def _is_stock_layer(kind: type) -> bool:
    return kind.__module__.startswith(_STOCK) and not issubclass(
        kind, (nn.Sequential, nn.ModuleList)
    )


def _check(theirs: nn.Module, record: _Record, path: str) -> None:
    """Refuse a module that has been changed, apart from its children."""
    name, own = path or "it", vars(theirs)
    if path and type(theirs) is not record.kind:
        raise UnservedError(f"{name} has become a {type(theirs).__name__}")
    for key, value in record.settings.items():
        now = own.get(key)
        if now is not value and (type(now) is not type(value) or now != value):
            raise UnservedError(f"{name} has another {key}")
    if replaced := [
        key for key in own if key != "forward" and callable(vars(record.kind).get(key))
    ]:
        raise UnservedError(f"{name} has another {replaced[0]}")
    children = [x for x, _ in theirs.named_children() if path or x in record.children]
    if children != [*record.children]:
        raise UnservedError(f"{name} has other parts")


def _bound(ours: Any, theirs: Any, record: _Record, path: str = "") -> Any:
    """Return a copy of ``ours``, which may be None, on the layers and tensors of ``theirs``."""
    if ours is not None and _is_stock_layer(record.kind):
        if not all(type(x).__module__.startswith(_STOCK) for x in theirs.modules()):
            raise UnservedError(f"{path} has become a {type(theirs).__name__}")
        return theirs
    theirs = unwrapped(theirs)
    _check(theirs, record, path)
    own, parts = (dict(() if x is None else x.named_children()) for x in (ours, theirs))
    children = own | {
        name: _bound(own.get(name), parts[name], child, f"{path}.{name}".lstrip("."))
        for name, child in record.children.items()
    }
    if ours is None:
        return None
    twin = copy.copy(ours)
    share_parts(twin, theirs)
    vars(twin)["_modules"] = {name: children[name] for name in own}
    # In training mode these two let a cloud depend on its batch mates, as Pointcept's always does.
    twin.training = theirs.training or isinstance(ours, (PointTransformerV3, PatchAttention))
    if isinstance(twin, PatchAttention) and not theirs.training:
        twin.jitter = None
    if isinstance(twin, DropPath):
        twin.drop_prob = theirs.drop_prob
    if isinstance(twin, RotaryPositions) and not hasattr(theirs, "inv_freq"):
        return RotaryPositions(ours.head_channels, ours.base)
    return twin


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {key: x.shape for key, x in model.state_dict().items()}


def _has_room(device: torch.device) -> bool:
    """Tell whether a device has as much memory free as this process holds."""
    if device.type != "cuda":
        return True
    return torch.cuda.mem_get_info(device)[0] > torch.cuda.memory_reserved(device)


class Binding:
    """A twin, and Pointcept's model as it was when that was bound."""

    def __init__(self, snapshot: Snapshot, model: Any) -> None:
        self.snapshot, self.device = snapshot, snapshot.tensors[0].device
        self.model, self.replayed = model, ReplayedAhead(model)
        self.has_lasted = False  # from one call to the next
        self._rows, self._has_met_fragments = 0, False

    def repays_replay(self, rows: int, training: bool) -> bool:
        """Note a batch. Recording repays neither for a single call, nor for validation's scenes.

        A tester's fragments are many, and come in runs of one size. The host limits all but large
        ones, for which padding would only cost time and memory.
        """
        self._has_met_fragments |= rows == self._rows
        self._rows = rows
        is_test = self._has_met_fragments and not torch.is_grad_enabled()
        return self.has_lasted and (training or (is_test and rows <= _LARGEST_FRAGMENT))

    def is_of(self, theirs: nn.Module) -> bool:
        """Tell whether nothing has changed since."""
        return self.snapshot.is_of(theirs) and self.snapshot.tensors[0].device == self.device


class Twin:
    """Builds, binds and keeps the twin of one of Pointcept's models."""

    def __init__(self, theirs: nn.Module, name: str, config: Mapping[str, Any]) -> None:
        self.record, self.fingerprint = _Record.of(theirs), fingerprint(type(theirs))
        try:
            with torch.device("meta"):
                self.template = from_pointcept(name, config)
        except ValueError as error:
            raise UnservedError(str(error).removeprefix("from_pointcept: ")) from None
        if _shapes(self.template) != _shapes(theirs):
            raise UnservedError("its parameters have other shapes than ours")
        self._bindings: dict[bool, Binding] = {}  # for training and for evaluation

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bindings": {}}

    def latest(self, training: bool) -> Binding | None:
        """Return the last binding for this mode, which may be out of date."""
        return self._bindings.get(training)

    def of(self, theirs: nn.Module) -> Binding:
        """Return the twin's binding, or raise ``UnservedError``. Its graphs are freed with it.

        Those of training outlast a validation, unless that might need their memory.
        """
        if (latest := self.latest(theirs.training)) is not None and latest.is_of(theirs):
            latest.has_lasted = True
            return latest
        snapshot = Snapshot(theirs)
        if any(map(has_hooks, snapshot.layers[1:])):
            raise UnservedError("one of its parts has a hook")
        if any("forward" in vars(layer) for layer in snapshot.layers[1:]):
            raise UnservedError("one of its parts has another forward")
        if fingerprint(self.record.kind) != self.fingerprint:
            raise UnservedError("its code has changed since it was built")
        with snapshot.tensors[0].device:
            model = _bound(self.template, theirs, self.record)
        latest, other = Binding(snapshot, model), self.latest(not theirs.training)
        self._bindings = {theirs.training: latest}
        if other is not None and other.device == latest.device and _has_room(latest.device):
            self._bindings[not theirs.training] = other
        return latest
