"""What ``FlopCounterMode`` counts: two for each multiply-add of a product over channels.

As for PyTorch's own attention, the softmax and the sums of table rows count nothing, and backward
includes finding the logits again. An edge to the key -1 counts like any other.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from torch_pointattn._torch_internals import has_values
from torch_pointattn.ops._registration import Signature, ops
from torch_pointattn.ops._vector_attention import Relation


def _count(op: Any, formula: Callable[..., int]) -> None:
    register_flop_formula(op, get_raw=True)(lambda *args, out_val=None: formula(*args))


def _product(pairs: int, features: Tensor) -> int:
    return 2 * pairs * features.shape[-2] * features.shape[-1]


def _window_pairs(x: dict[str, Any]) -> int:
    """Without values, as while tracing, the windows are taken to be equally large."""
    ptr, key_ptr = x["ptr"], x["ptr"] if x["key_ptr"] is None else x["key_ptr"]
    if not has_values(ptr):
        return x["q"].shape[0] * x["k"].shape[0] // torch.sym_max(ptr.shape[0] - 1, 1)
    keys = key_ptr[1:] - (key_ptr[:-1] if x["key_start"] is None else x["key_start"])
    return int((ptr.diff().long() * keys).sum())


def _count_attention(op: Any, of_logits: int, of_values: int) -> None:
    signature = Signature(op.default)

    def products(*args: Any) -> int:
        """The key table adds a second product to each logit; the other tables join a sum."""
        x = signature.bind(args)
        pairs = x["index"].shape[0] if "index" in x else _window_pairs(x)
        logits = of_logits * (1 + (x["table_k"] is not None)) * x["q"].shape[2]
        return 2 * pairs * x["q"].shape[1] * (logits + of_values * x["v"].shape[2])

    _count(op, products)


def _count_conv(op: Any) -> None:
    signature = Signature(op.default)

    def products(*args: Any) -> int:
        """Without values, as while tracing, every tap is taken to have a voxel."""
        x = signature.bind(args)
        is_fine = x["transposed"] or x["coarse_neighbors"] is None
        table = x["neighbors" if is_fine else "coarse_neighbors"]
        pairs = int((table >= 0).sum()) if has_values(table) else table.numel()
        if "weight" in x:
            passes = (x["wanted"] & 3).bit_count() if "wanted" in x else 1
            return 2 * passes * pairs * x["weight"].shape[0] * x["weight"].shape[4]
        return 2 * pairs * x["grad"].shape[1] * x["x"].shape[1]

    _count(op, products)


def _relation_products(*args: Any) -> int:
    """Each edge's products with the matrices count once, and again for each that is wanted."""
    x = Relation(*args[:-1])
    slots, points = (x.k if x.index_ is None else x.index_).shape[:2]
    matrices = [(Relation._fields.index(n), getattr(x, n)) for n in ("mix", "hidden", "encoder")]
    return (
        2
        * slots
        * points
        * sum(m.numel() * (1 + (i in args[-1])) for i, m in matrices if m is not None)
    )


def _count_dense(op: Any, passes: int) -> None:
    signature = Signature(op.default)

    def products(*args: Any) -> int:
        x = signature.bind(args)
        weights = [x.get(name) for name in ("weight", "hidden_weight")]
        return 2 * passes * x["x"].shape[0] * sum(w.numel() for w in weights if w is not None)

    _count(op, products)


def _qkv_products(products: int, qkv: Tensor, _: int, ptr: Tensor, *rest: Any) -> int:
    sides = {"q": qkv, "k": qkv, "ptr": ptr, "key_ptr": None, "key_start": rest[1]}
    return 2 * products * _window_pairs(sides) * (qkv.shape[1] // 3)


for _op in (ops.feed_forward, ops.linear_norm):
    _count_dense(_op, 1)
for _op in (ops._feed_forward_backward, ops._linear_norm_backward):
    _count_dense(_op, 2)  # as for the layers that they stand for
_count(ops._qkv_attention, lambda *args: _qkv_products(2, *args))
_count(ops._qkv_attention_backward, lambda *args: _qkv_products(5, *args[4:]))
_count(ops._relation_partials, _relation_products)
for _op in (
    ops.sparse_conv,
    ops._sparse_conv_input_grad,
    ops._sparse_conv_weight_grad,
    ops._sparse_conv_backward,
):
    _count_conv(_op)
for _op in (ops.neighbor_attention, ops.window_attention):
    _count_attention(_op, 1, 1)
for _op in (ops._neighbor_attention_backward, ops._window_attention_backward):
    _count_attention(_op, 3, 2)
for _op in (
    ops.edge_dot,
    ops.edge_aggregate,
    ops.edge_table_dot,
    ops.edge_table_aggregate,
    ops._edge_table_grad,
):
    _count(_op, lambda first, second, index, *_: _product(index.shape[0], second))
_count(ops._position_logits, lambda q, k, _, __, row, *___: 2 * _product(row.shape[0], q))
_count(ops._grid_logits, lambda q, k, *_: 2 * q.numel() * k.shape[1])
_count(ops.aggregation, lambda x, position, *_: 2 * position.numel())
_count(ops._aggregation_spread, lambda grad, weight, *_: 2 * grad.numel() * weight.shape[1])
_count(ops._aggregation_weight_grad, lambda grad, x, position, *_: 2 * position.numel())
