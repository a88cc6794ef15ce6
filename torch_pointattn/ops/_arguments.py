"""Checks for what is composed of our operators, so that errors name the caller's arguments."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_pointattn._torch_internals import assert_on_device
from torch_pointattn.ops._ptr import batch_from_ptr
from torch_pointattn.ops._registration import ops

_Result = TypeVar("_Result")


class BadArgumentError(RuntimeError):
    """Its message lacks the function's name, which that function adds."""


def complaint_of(error: RuntimeError, names: Mapping[str, str]) -> str | None:
    """Return what one of our operators complains of, with its arguments renamed; else None."""
    source, _, complaint = str(error).partition(": ")
    if source != "Windows" and not (source.isidentifier() and hasattr(ops, source)):
        return None
    words = "|".join(map(re.escape, names)) or "(?!)"
    return re.sub(rf"\b({words})(?!\w)", lambda word: names[word[0]], complaint)


def call(op: Callable[..., _Result], names: Mapping[str, str], *args: Any) -> _Result:
    """Call one of our operators, and word its complaints with the caller's argument ``names``."""
    try:
        return op(*args)
    except RuntimeError as error:
        if (complaint := complaint_of(error, names)) is None:
            raise
        raise BadArgumentError(complaint) from None


def differ(size: int, wanted: int) -> bool:
    """Compare two sizes, also while tracing."""
    if not torch.compiler.is_compiling():
        return size != wanted
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    if guard_or_false(size != wanted):
        return True
    torch._check(size == wanted)  # Sizes that depend on the data are compared when they are known.
    return False


def _fits(sizes: torch.Size, shape: tuple[int | str, ...]) -> bool:
    for size, wanted in zip(sizes, shape, strict=False):
        if not isinstance(wanted, str) and differ(size, wanted):
            return False
    return len(sizes) == len(shape)


def check_shape(name: str, tensor: Tensor, shape: tuple[int | str, ...], like: Tensor) -> None:
    """Check an argument that stock operators meet first. A string in ``shape`` is any size."""
    if not isinstance(tensor, Tensor):
        raise BadArgumentError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if not _fits(tensor.shape, shape):
        expected = str(shape).replace("'", "")
        raise BadArgumentError(f"{name} must have shape {expected}, got {tuple(tensor.shape)}")
    if tensor.device != like.device:
        raise BadArgumentError(f"{name} must be on {like.device}, got {tensor.device}")


def check(name: str, tensor: Tensor, shape: tuple[int | str, ...], like: Tensor) -> None:
    """Do ``check_shape``, for a tensor that must be floating."""
    check_shape(name, tensor, shape, like)
    if not tensor.is_floating_point():
        dtype = str(tensor.dtype).removeprefix("torch.")
        raise BadArgumentError(f"{name} must be floating point, got {dtype}")


def expect(holds: Tensor, complaint: str) -> None:
    """Check values as the operators do: at once on the CPU, and by an assertion on a GPU."""
    on_host = holds.is_cpu or os.environ.get("TORCH_POINTATTN_CHECK", "") not in ("", "0")
    if torch.compiler.is_compiling() or not on_host:
        assert_on_device(holds.all(), complaint)
    elif not holds.all():
        raise BadArgumentError(complaint)


def constant(caller: str, name: str, value: Any) -> Any:
    """Return a length or share as a Python number. No result has a gradient in it."""
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, Tensor) and value.requires_grad:
        raise RuntimeError(
            f"{caller}: {name} must be a constant, got a tensor that requires a gradient; "
            "detach it, since the result has no gradient in it"
        )
    return value.item() if hasattr(value, "item") else value


def constants(caller: str, **values: Any) -> list[Any]:
    """Do ``constant`` for each."""
    return [constant(caller, name, value) for name, value in values.items()]


def axes_first(name: str, table: Tensor, features: Tensor) -> Tensor:
    """Turn a table of pointops2, (L, H, D, A), into one of ours."""
    check(name, table, ("L", *features.shape[1:], "A"), features)
    return table.permute(3, 0, 1, 2)


def rows_of_edges(name: str, offsets: Tensor, num_edges: int, features: Tensor) -> Tensor:
    """Give each edge its query, from boundaries with a leading zero."""
    if offsets.device != features.device:
        raise BadArgumentError(f"{name} must be on {features.device}, got {offsets.device}")
    return call(batch_from_ptr, {"ptr": name}, offsets, num_edges)
