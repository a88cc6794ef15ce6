"""Which of our operators have a standard form, and how the exporter calls those forms.

A form takes its operator's arguments, with arrays for tensors, and may return integers of any type.
It may leave out the last results, which a backward pass needs.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import ir

from torch_pointattn._torch_internals import OpOverload, name_of, schema_of
from torch_pointattn._torch_internals.exporter import nodes_of_translation
from torch_pointattn.onnx import _attention, _cells, _conv, _curves, _dense, _segments, _stock_forms
from torch_pointattn.onnx._arrays import FLOAT, Array, collecting, node
from torch_pointattn.ops._dense import TYPE_NAMES
from torch_pointattn.ops._registration import Signature

FORMS: dict[str, Callable[..., Any]] = {
    "_cut_patches": _segments.cut_patches,
    "_level_orders": _curves.level_orders,
    "_qkv_attention": _attention.qkv_attention,
    "_voxel_levels": _curves.voxel_levels,
    "_window_of_points": _segments.window_of_points,
    "batch_from_ptr": _segments.batch_from_ptr,
    "curve_windows": _curves.curve_windows,
    "feed_forward": _dense.feed_forward,
    "group": _segments.group,
    "linear_norm": _dense.linear_norm,
    "pool": _segments.pool,
    "ptr_from_batch": _segments.ptr_from_batch,
    "ptr_from_offset": _segments.ptr_from_offset,
    "rotary": _dense.rotary,
    "sparse_conv": _conv.sparse_conv,
    "submanifold_map": _conv.submanifold_map,
    "unpool": _segments.unpool,
    "voxel_sample": _cells.voxel_sample,
    "voxel_windows": _cells.voxel_windows,
    "window_attention": _attention.window_attention,
}

_RESULT, _LEFT_OUT = "torch_pointattn.result", "torch_pointattn.left_out"  # keys of a value's meta


def translations(program: torch.export.ExportedProgram) -> dict[Any, Callable[..., Any]]:
    """Return the exporter's table, or refuse those of our operators that have no form."""
    calls = [
        x for x in nodes_in(program) if getattr(x.target, "namespace", "") == "torch_pointattn"
    ]
    used: set[Any] = {call.target for call in calls}
    if missing := sorted({name_of(op).lstrip("_") for op in used if name_of(op) not in FORMS}):
        raise NotImplementedError(
            f"onnx.export: there is no form in standard ONNX for {', '.join(missing)}; compute "
            "that outside the module, or use aoti.package"
        )
    for call in calls:
        values = [x.meta["val"] for x in (call, *call.all_input_nodes)]
        types = [TYPE_NAMES.get(getattr(x, "dtype", None)) for x in values]
        if any(x in ("float16", "bfloat16") for x in (*types, *call.args, *call.kwargs.values())):
            raise NotImplementedError(
                f"onnx.export: {call.name} must have float32, got a half type; export "
                "module.float(), without autocast"
            )
    forms = {op: FORMS[name_of(op)] for op in used} | _stock_forms.FORMS
    return {op: _translation(op, form) for op, form in forms.items()}


def nodes_in(program: torch.export.ExportedProgram) -> list[torch.fx.Node]:
    """Return the nodes of the program and of its subgraphs."""
    parts = (x for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule))
    return [node for part in parts for node in part.graph.nodes]


def _translation(op: OpOverload, form: Callable[..., Any]) -> Callable[..., Any]:
    name, count = name_of(op), len(schema_of(op).returns)

    def translate(*args: Any, **kwargs: Any) -> Any:
        given = Signature(op).bind(args) | kwargs
        with collecting(nodes_of_translation()):
            found = form(
                **{k: Array(x) if isinstance(x, ir.Value) else x for k, x in given.items()}
            )
            results = [*map(_result, found if isinstance(found, Sequence) else [found])]
            results += [_left_out(f"result {i} of {name}") for i in range(len(results), count)]
        return results[0] if isinstance(found, Array) else results

    # PyTorch 2.10 would find that no call fits those parameters, and take its own translation.
    translate.__signature__ = inspect.Signature()  # type: ignore[attr-defined]
    return translate


def _result(x: Array) -> ir.Value:
    """The exporter gives it the operator's type, to which ``finish_results`` then casts."""
    value = node("Identity", x).value
    value.meta.update(x.value.meta)
    value.type, value.meta[_RESULT] = None, x.dtype
    return value


def _left_out(what: str) -> ir.Value:
    value = node("Constant", value_float=0.0, dtype=FLOAT).value
    value.type, value.meta[_LEFT_OUT] = None, what
    return value


def finish_results(graph: ir.Graph) -> None:
    """Cast the forms' results, and refuse a graph that uses one that was left out."""
    for producer in graph.all_nodes():
        value = producer.outputs[0]
        if _LEFT_OUT in value.meta and (value.uses() or value.is_graph_output()):
            raise NotImplementedError(
                f"onnx.export: there is no form in standard ONNX for {value.meta[_LEFT_OUT]}"
            )
        if value.dtype is not None and value.meta.get(_RESULT, value.dtype) != value.dtype:
            producer.op_type = "Cast"
            producer.attributes.add(ir.AttrInt64("to", value.dtype.value))
