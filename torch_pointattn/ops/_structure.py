"""What ``Graph``, ``Windows`` and ``KernelMap`` share."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torch_pointattn._torch_internals import register_tensor_fields

# The arguments that shaped a structure, by name, so that a layer can compare its own. They
# are no part of a traced program's inputs.
Settings = dict[str, Any] | None


def publish(structure: type) -> None:
    """Let a structure pass through export and ``torch.load``, under a name that never changes."""
    structure.__module__ = "torch_pointattn"
    name = f"torch_pointattn.{structure.__name__}"
    tensors = [field.name for field in dataclasses.fields(structure) if field.name != "settings"]
    register_tensor_fields(structure, name, tensors, "settings")
    torch.serialization.add_safe_globals([structure])


def moved(device: torch.device | str | int, non_blocking: bool, *fields: Tensor | None) -> Any:
    """Return a structure's fields on ``device``; absent ones stay ``None``."""
    return [None if x is None else x.to(device=device, non_blocking=non_blocking) for x in fields]
