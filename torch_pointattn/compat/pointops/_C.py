"""Raw entry points. They add into the caller's tensors, and ignore the leading sizes."""

import torch
from torch import Tensor

from torch_pointattn.compat._adapter import adapter, deliver
from torch_pointattn.ops._arguments import check
from torch_pointattn.ops._edge import edge_aggregate, edge_dot
from torch_pointattn.ops._errors import call
from torch_pointattn.ops._registration import ops

_FORWARD = {"row": "index_target", "col": "index_refer"}
_BACKWARD = {"row": "index_refer", "col": "index_target"}


@adapter(keep_types=True)
@torch.no_grad()
def attention_relation_step_forward_cuda(
    m: int,
    g: int,
    c: int,
    query: Tensor,
    key: Tensor,
    weight: Tensor,
    index_target: Tensor,
    index_refer: Tensor,
    output: Tensor,
) -> None:
    result = ops.attention_relation_step(query, key, weight, index_target, index_refer)
    deliver(add=[("output", output, result)])


@adapter(keep_types=True)
@torch.no_grad()
def attention_relation_step_backward_cuda(
    m: int,
    g: int,
    c: int,
    query: Tensor,
    grad_query: Tensor,
    key: Tensor,
    grad_key: Tensor,
    weight: Tensor,
    grad_weight: Tensor,
    index_target: Tensor,
    index_refer: Tensor,
    grad_output: Tensor,
) -> None:
    check("query", query, ("N", "H", "D"), query)
    check("key", key, ("M", *query.shape[1:]), query)
    check("weight", weight, (query.shape[2],), query)
    names, edges = {"weight": "grad_output", "v": "key", **_FORWARD}, (index_target, index_refer)
    keys = call(edge_aggregate, names, grad_output, key, *edges, query.shape[0])
    names = {"weight": "grad_output", "v": "query", **_BACKWARD}
    queries = call(edge_aggregate, names, grad_output, query, *edges[::-1], key.shape[0])
    deliver(
        add=[
            ("grad_query", grad_query, keys * weight),
            ("grad_key", grad_key, queries * weight),
            ("grad_weight", grad_weight, (keys * query).sum((0, 1))),
        ]
    )


@adapter({"v": "value", **_FORWARD}, keep_types=True)
@torch.no_grad()
def attention_fusion_step_forward_cuda(
    m: int,
    g: int,
    c: int,
    weight: Tensor,
    value: Tensor,
    index_target: Tensor,
    index_refer: Tensor,
    output: Tensor,
) -> None:
    check("output", output, ("N", "H", "D"), value)
    result = edge_aggregate(weight, value, index_target, index_refer, output.shape[0])
    deliver(add=[("output", output, result)])


@adapter(keep_types=True)
@torch.no_grad()
def attention_fusion_step_backward_cuda(
    m: int,
    g: int,
    c: int,
    weight: Tensor,
    grad_weight: Tensor,
    value: Tensor,
    grad_value: Tensor,
    index_target: Tensor,
    index_refer: Tensor,
    grad_output: Tensor,
) -> None:
    names, edges = {"q": "grad_output", "k": "value", **_FORWARD}, (index_target, index_refer)
    of_weight = call(edge_dot, names, grad_output, value, *edges)
    names = {"v": "grad_output", **_BACKWARD}
    of_value = call(edge_aggregate, names, weight, grad_output, *edges[::-1], value.shape[0])
    deliver(add=[("grad_weight", grad_weight, of_weight), ("grad_value", grad_value, of_value)])
