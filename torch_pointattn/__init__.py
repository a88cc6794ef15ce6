"""Attention for point clouds, as PyTorch operators that compile and export."""

from torch_pointattn.ops import (
    batch_from_ptr,
    edge_aggregate,
    edge_dot,
    edge_softmax,
    edge_table_aggregate,
    edge_table_dot,
    grid_bias,
    index_mul,
    ptr_from_batch,
    ptr_from_offset,
)

__version__ = "0.1.0"

__all__ = [
    "batch_from_ptr",
    "edge_aggregate",
    "edge_dot",
    "edge_softmax",
    "edge_table_aggregate",
    "edge_table_dot",
    "grid_bias",
    "index_mul",
    "ptr_from_batch",
    "ptr_from_offset",
]
