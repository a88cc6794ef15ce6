"""Forms of stock operators that PyTorch's exporter gets wrong without an error, or lacks.

Their arguments have the names that the operators' schemas give them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_pointattn.onnx._arrays import INT64, Array, array, full, node, nodes, vector, where

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _alike(x: Any, y: Any) -> tuple[Array, Array]:
    """The exporter has promoted the tensors, but a number or a size may stand for one."""
    tensors = [z.dtype for z in (x, y) if isinstance(z, Array) and z.value.shape != ()]
    dtype = tensors[0] if tensors else (x if isinstance(x, Array) else y).dtype
    return array(x, dtype).to(dtype), array(y, dtype).to(dtype)


def fmod(self: Any, other: Any) -> Array:
    """ONNX Runtime would round integers to float64."""
    self, other = _alike(self, other)
    if self.dtype.is_integer():
        return self - self // other * other
    return node("Mod", self, other, fmod=1)


def _is_rounded_up(rest: Array, other: Array) -> Array:
    return ((rest < 0) & (other > 0)) | ((rest > 0) & (other < 0))


def remainder(self: Any, other: Any) -> Array:
    self, other = _alike(self, other)
    rest = fmod(self, other)
    return where(_is_rounded_up(rest, other), rest + other, rest)


def divide(self: Any, other: Any, rounding_mode: str | None) -> Array:
    """The exporter takes the floor of a float32 quotient, which may lie in the next cell."""
    self, other = _alike(self, other)
    is_float, quotient = not self.dtype.is_integer(), self / other
    if rounding_mode == "trunc" and is_float:
        return where(quotient < 0, node("Ceil", quotient), node("Floor", quotient))
    if rounding_mode != "floor":
        return quotient
    rest = fmod(self, other)
    if is_float:
        quotient = where(other.equals(0), quotient, node("Round", (self - rest) / other))
    return quotient - _is_rounded_up(rest, other).to(self.dtype)


def scatter_reduce(
    self: Array, dim: int, index: Array, src: Array, reduce: str, include_self: bool
) -> Array:
    """For a mean, the exporter takes the last member."""

    def scatter(x: Array, updates: Array, reduction: str = "none") -> Array:
        return node("ScatterElements", x, index, updates, axis=dim, reduction=reduction)

    src = node("Slice", src, index.shape * 0, index.shape)
    if not include_self:
        neutral = full(int(reduce == "prod"), src.dtype, index.shape)
        self = scatter(self, src if reduce in ("amax", "amin") else neutral)
    out = scatter(self, src, _REDUCTIONS[reduce])
    if reduce != "mean":
        return out
    counts = scatter(full(int(include_self), INT64, self.shape), full(1, INT64, index.shape), "add")
    counts = counts.maximum(1).to(out.dtype)
    return divide(out, counts, "floor") if out.dtype.is_integer() else out / counts


def stable_sort(self: Array, stable: bool, dim: int, descending: bool) -> list[Array]:
    inputs = self, vector(self.size(dim))
    return [*nodes("TopK", inputs, [self.dtype, INT64], axis=dim, largest=int(descending))]


_aten = torch.ops.aten
FORMS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([_aten.fmod.Tensor, _aten.fmod.Scalar], fmod),
    **dict.fromkeys(
        [_aten.remainder.Tensor, _aten.remainder.Scalar, _aten.remainder.Scalar_Tensor], remainder
    ),
    **dict.fromkeys([_aten.div.Tensor_mode, _aten.div.Scalar_mode], divide),
    **dict.fromkeys(
        [_aten.floor_divide.default, _aten.floor_divide.Scalar],
        partial(divide, rounding_mode="floor"),
    ),
    _aten.scatter_reduce.two: scatter_reduce,
    _aten.sort.stable: stable_sort,
}
