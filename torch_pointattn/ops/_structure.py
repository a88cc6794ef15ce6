"""What ``Graph`` and ``Windows`` share."""

from typing import Any

import torch
from torch import Tensor


def publish(structure: type) -> None:
    """Let a structure pass through export and ``torch.load``, under a name that never changes."""
    structure.__module__ = "torch_pointattn"
    name = f"torch_pointattn.{structure.__name__}"
    torch.export.register_dataclass(structure, serialized_type_name=name)
    torch.serialization.add_safe_globals([structure])


def moved(device: torch.device | str | int, non_blocking: bool, *fields: Tensor | None) -> Any:
    """Return a structure's fields on ``device``; absent ones stay ``None``."""
    return [None if x is None else x.to(device=device, non_blocking=non_blocking) for x in fields]
