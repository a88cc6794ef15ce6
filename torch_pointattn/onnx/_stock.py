"""Mend what PyTorch's exporter makes of stock operators."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir

from torch_pointattn.onnx._arrays import (
    INT64,
    Array,
    arange,
    array,
    collecting,
    full,
    node,
    nodes,
    required,
    where,
)
from torch_pointattn.onnx._table import nodes_in

_aten = torch.ops.aten
_PLACE_OF_INDEX = {
    **dict.fromkeys([_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default], 1),
    **dict.fromkeys([_aten.index_add.default, _aten.index_add_.default], 2),
    **dict.fromkeys([_aten.index_fill.int_Scalar, _aten.index_fill_.int_Scalar], 2),
}


def prepare(program: torch.export.ExportedProgram) -> None:
    """Cast int32 indices, for which the exporter writes invalid nodes."""
    for call in nodes_in(program):
        if call.target in _PLACE_OF_INDEX:
            _widen_indices(call, _PLACE_OF_INDEX[call.target])
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            part.recompile()


def _widen_indices(call: torch.fx.Node, place: int) -> None:
    def widen(index: torch.fx.Node) -> torch.fx.Node:
        if index.meta["val"].dtype != torch.int32:
            return index
        with call.graph.inserting_before(call):
            wide = call.graph.call_function(_aten.to.dtype, (index, torch.int64))
        wide.meta = index.meta | {"val": index.meta["val"].long()}
        wide.meta.pop("unbacked_bindings", None)
        return wide

    call.update_arg(place, torch.fx.map_arg(call.args[place], widen))


def finish(graph: ir.Graph) -> None:
    """Replace the nodes that ONNX Runtime gets wrong."""
    calls: list[Any] = [*graph.all_nodes()]
    for call in calls:
        if call.op_type.startswith("Reduce") and len(call.inputs) == 2 and call.inputs[0].shape:
            _count_axes_from_the_front(call)
        if (form := _repair_of(call)) is not None:
            written: list[ir.Node] = []
            with collecting(written):
                results = form(call, *map(Array, call.inputs))
            values = [x.value for x in ([results] if isinstance(results, Array) else results)]
            ir.convenience.replace_nodes_and_values(
                call.graph, call, [call], written, call.outputs, values
            )


def _count_axes_from_the_front(call: Any) -> None:
    """Some releases of ONNX Runtime, such as 1.30, pass over a negative axis of an empty tensor."""
    written: list[ir.Node] = []
    with collecting(written):
        axes = node("Mod", Array(call.inputs[1]), array(len(call.inputs[0].shape)), dtype=INT64)
    call.prepend(written)
    call.replace_input_with(1, axes.value)


def _repair_of(call: ir.Node) -> Callable[..., Array | list[Array]] | None:
    if call.op_type == "TopK":
        return _top_k
    if call.op_type == "ScatterND" and call.attributes.get_string("reduction", "none") != "none":
        return _scatter_elements
    is_wide = any(x is not None and x.dtype == INT64 for x in (*call.inputs[:1], *call.outputs))
    return _THROUGH_FLOAT64.get(call.op_type) if is_wide else None


def _top_k(call: Any, x: Array, k: Array) -> list[Array]:
    """ONNX Runtime 1.30 crashes if it is asked for any elements of no rows."""
    axis, asked = call.attributes.get_int("axis", -1), k.minimum(node("Size", x, dtype=INT64))
    shape = node("ScatterElements", x.shape, [axis], k)
    results = nodes("TopK", [x, asked], [x.dtype, INT64], **call.attributes)
    return [result.reshape(shape) for result in results]


def _again(call: Any, first: Array, *others: Array) -> Array:
    return node(call.op_type, first, *others, dtype=INT64, **call.attributes)


def _sum(call: Any, x: Array, *axes: Array) -> Array:
    """Sums of 21 bits at a time stay exact."""
    x, total = node("Identity", x, dtype=INT64), array(0)
    for shift in (42, 21, 0):
        digits = x // 2**shift
        x, total = x - digits * 2**shift, total + _again(call, digits, *axes) * 2**shift
    return total


def _product(call: Any, x: Array, *axes: Array) -> Array:
    product = _again(call, x, *axes)
    return required(product, _is_exact(product), "a product of integers must be below 2^53")


def _power(call: Any, base: Array, exponent: Array) -> Array:
    """A large power is found by squaring."""
    rounded, exact = _again(call, base, exponent), array(1)
    base, exponent = node("Identity", base, dtype=INT64), exponent.long()
    for bit in range(6):
        exact, base = exact * where((exponent // 2**bit % 2).equals(1), base, 1), base * base
    return where(_is_exact(rounded), rounded, exact)


def _is_exact(x: Array) -> Array:
    return (x > -(2**53)) & (x < 2**53)


# ONNX Runtime computes these in float64, which loses the last bits of a voxel's key.
_THROUGH_FLOAT64: dict[str, Callable[..., Array]] = {
    "ReduceSum": _sum,
    "ReduceProd": _product,
    "Pow": _power,
}


def _scatter_elements(call: Any, data: Array, index: Array, updates: Array) -> Array:
    """``ScatterND`` with a reduction loses updates on several threads."""
    depth = index.size(-1)
    sizes, rest = data.shape[:depth], data.shape[depth:]
    index = node("Flatten", index, axis=-1, dtype=INT64)
    index = where(index < 0, index + sizes, index)
    index = required(index, (index >= 0) & (index < sizes), "an index is out of bounds")
    axes = arange(depth)
    strides = where(axes.unsqueeze(1) < axes, sizes, 1).reduce("Prod", 1)
    rows = (index @ strides.unsqueeze(1)).reshape(index.size(), full(1, INT64, rest.shape))
    updates = updates.reshape(index.size(), rest)
    flat = data.reshape(sizes.reduce("Prod"), rest)
    reduction = call.attributes.get_string("reduction")
    out = node("ScatterElements", flat, rows.expand(updates.shape), updates, reduction=reduction)
    return out.reshape(data.shape)
