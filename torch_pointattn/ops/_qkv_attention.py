"""Attention in windows without tables, from one projection ``(N, 3 H D)`` to ``(N, H D)``.

It does what ``window_attention`` does between two views, but its gradient comes as one tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pointattn._torch_internals import caller_of
from torch_pointattn.ops._autograd import Derivatives, gradients_through, is_backward_recorded
from torch_pointattn.ops._registration import ops, register

# (qkv, heads, ptr, order, key_start, scale, with_rest) gives window_attention's three results.
qkv_attention = ops._qkv_attention.default
_backward = caller_of(ops._qkv_attention_backward.default)


def _formula(
    qkv: Tensor, heads: int, ptr: Tensor, order: Tensor, start: Any, scale: Any, with_rest: bool
) -> tuple[Tensor, ...]:
    q, k, v = torch.unflatten(qkv, 1, (3, heads, qkv.shape[1] // 3 // heads)).unbind(1)
    tables = [None] * 5
    out, *rest = ops.window_attention.default(
        q, k, v, ptr, order, *tables, scale, with_rest, None, None, None, start
    )
    return out.flatten(1), *rest


def _gradients(grads: Sequence[Any], needs: Any, *kept: Any) -> tuple[Any, ...]:
    if grads[0] is None:
        return ()
    if is_backward_recorded():
        return tuple(gradients_through(lambda *x: _formula(*x)[0], grads[0], [True], kept[3:]))
    return (_backward(grads[0], *kept[:-1]),)


def _fake(qkv: Tensor, heads: int, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    points, channels = qkv.shape[0], qkv.shape[1] // 3
    wide = torch.promote_types(qkv.dtype, torch.float32)
    has_rest = rest[-1] and qkv.dtype != wide
    return (
        qkv.new_empty(points, channels),
        qkv.new_empty(points, heads, 2, dtype=wide),
        qkv.new_empty(points, heads, channels // heads if has_rest else 0),
    )


QKV_ATTENTION = Derivatives(
    _gradients,
    keep=lambda outputs, *args: (*outputs, *args),
    fill_missing=False,
    constant_outputs=[1, 2],
    recorded_arguments=lambda args: (*args[:-1], True),
    formula=_formula,
)
register(qkv_attention, fake=_fake, derivatives=QKV_ATTENTION, features=["qkv"])
register(
    ops._qkv_attention_backward.default,
    fake=lambda grad, out, stats, rest, qkv, *_: qkv.new_empty(qkv.shape),
)
