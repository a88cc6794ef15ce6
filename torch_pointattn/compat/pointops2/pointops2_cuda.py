"""Raw entry points. They write into the caller's tensors, and ignore the leading sizes."""

from typing import Any

import torch
from torch import Tensor

from torch_pointattn.compat._adapter import adapter, deliver
from torch_pointattn.compat.pointops2 import _attention
from torch_pointattn.ops._arguments import check
from torch_pointattn.ops._edge import edge_aggregate, edge_dot, edge_table_aggregate, edge_table_dot
from torch_pointattn.ops._errors import call
from torch_pointattn.ops._legacy import axes_first, rows_of_edges
from torch_pointattn.ops._registration import ops


def _table_grad(weight: Tensor, x: Tensor, index: Tensor, rel_idx: Tensor, table: Tensor) -> Tensor:
    return ops._edge_table_grad(weight, x, index, rel_idx, table.shape[0]).permute(1, 2, 3, 0)


@adapter(keep_types=True)
@torch.no_grad()
def dot_prod_with_idx_forward_cuda(
    N: int,
    M: int,
    h: int,
    hdim: int,
    q: Tensor,
    index: Tensor,
    table: Tensor,
    rel_idx: Tensor,
    output: Tensor,
) -> None:
    """Add into ``output``."""
    deliver(add=[("output", output, _attention.dot_prod_with_idx(q, index, table, rel_idx))])


@adapter(keep_types=True)
@torch.no_grad()
def dot_prod_with_idx_forward_cuda_v3(
    N: int,
    M: int,
    h: int,
    hdim: int,
    n_max: Any,
    q: Tensor,
    index_q_offsets: Tensor,
    k: Tensor,
    index_k: Tensor,
    table_q: Tensor,
    table_k: Tensor,
    rel_idx: Tensor,
    output: Tensor,
) -> None:
    """Overwrite ``output``."""
    result = ops.dot_prod_with_idx_v3(q, index_q_offsets, 0, k, index_k, table_q, table_k, rel_idx)
    deliver([("output", output, result)])


@adapter({"weight": "grad_out", "rel": "rel_idx"}, keep_types=True)
@torch.no_grad()
def dot_prod_with_idx_backward_cuda_v3(
    N: int,
    M: int,
    h: int,
    hdim: int,
    n_max: Any,
    grad_out: Tensor,
    q: Tensor,
    index_q_offsets: Tensor,
    k: Tensor,
    index_k: Tensor,
    table_q: Tensor,
    table_k: Tensor,
    rel_idx: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_table_q: Tensor,
    grad_table_k: Tensor,
) -> None:
    """Overwrite ``grad_q``, and add into the other gradients."""
    check("q", q, ("N", "H", "D"), q)
    check("k", k, ("M", *q.shape[1:]), q)

    def pull_back(side: str, x: Tensor, index: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        names = {"weight": "grad_out", "index": f"index_{side}", "rel": "rel_idx"}
        ours = axes_first(f"table_{side}", table, x)
        of_x = call(edge_table_aggregate, names, grad_out, ours, index, rel_idx, x.shape[0])
        return of_x, _table_grad(grad_out, x, index, rel_idx, table)

    of_k, of_table_k = pull_back("k", k, index_k, table_k)
    row = rows_of_edges("index_q_offsets", index_q_offsets, index_k.shape[0], q)
    of_q, of_table_q = pull_back("q", q, row, table_q)
    deliver(
        overwrite=[("grad_q", grad_q, of_q)],
        add=[
            ("grad_k", grad_k, of_k),
            ("grad_table_q", grad_table_q, of_table_q),
            ("grad_table_k", grad_table_k, of_table_k),
        ],
    )


@adapter(keep_types=True)
@torch.no_grad()
def attention_step2_with_rel_pos_value_forward_cuda_v2(
    N: int,
    M: int,
    h: int,
    hdim: int,
    n_max: Any,
    attn: Tensor,
    v: Tensor,
    index0_offsets: Tensor,
    index1: Tensor,
    table: Tensor,
    rel_idx: Tensor,
    output: Tensor,
) -> None:
    """Overwrite ``output``."""
    op = ops.attention_step2_with_rel_pos_value_v2
    deliver([("output", output, op(attn, v, index0_offsets, 0, index1, table, rel_idx))])


@adapter(
    {
        "q": "grad_out",
        "x": "grad_out",
        "k": "v",
        "col": "index1",
        "weight": "attn",
        "rel": "rel_idx",
    },
    keep_types=True,
)
@torch.no_grad()
def attention_step2_with_rel_pos_value_backward_cuda_v2(
    N: int,
    M: int,
    h: int,
    hdim: int,
    n_max: Any,
    grad_out: Tensor,
    index0_offsets: Tensor,
    index1: Tensor,
    attn: Tensor,
    v: Tensor,
    table: Tensor,
    rel_idx: Tensor,
    grad_attn: Tensor,
    grad_v: Tensor,
    grad_table: Tensor,
) -> None:
    """Overwrite ``grad_attn``, and add into the other gradients."""
    row = rows_of_edges("index0_offsets", index0_offsets, index1.numel(), v)
    of_attn = edge_dot(grad_out, v, row, index1)
    of_attn += edge_table_dot(grad_out, axes_first("table", table, v), row, rel_idx)
    deliver(
        overwrite=[("grad_attn", grad_attn, of_attn)],
        add=[
            ("grad_v", grad_v, edge_aggregate(attn, grad_out, index1, row, v.shape[0])),
            ("grad_table", grad_table, _table_grad(attn, grad_out, row, rel_idx, table)),
        ],
    )
