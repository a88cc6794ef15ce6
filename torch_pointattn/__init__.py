"""Attention for point clouds, as PyTorch operators that compile and export."""

from importlib import import_module as _import_module
from typing import Any as _Any

from torch_pointattn import aoti, models, nn  # noqa: F401
from torch_pointattn.ops import _flops, _grouping, _legacy  # noqa: F401
from torch_pointattn.ops._components import connected_components
from torch_pointattn.ops._conv import sparse_conv
from torch_pointattn.ops._dense import feed_forward, linear_norm
from torch_pointattn.ops._edge import edge_aggregate, edge_dot, edge_table_aggregate, edge_table_dot
from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._grid import grid_bias
from torch_pointattn.ops._index_mul import index_mul
from torch_pointattn.ops._kernel_map import KernelMap, generative_map, strided_map, submanifold_map
from torch_pointattn.ops._lovasz import lovasz_softmax
from torch_pointattn.ops._neighbor_attention import neighbor_attention
from torch_pointattn.ops._partition import (
    curve_windows,
    relative_bins,
    stratified_graph,
    voxel_windows,
)
from torch_pointattn.ops._pool import group, interpolate, pool, pool_neighbors, unpool
from torch_pointattn.ops._ptr import batch_from_ptr, ptr_from_batch, ptr_from_offset
from torch_pointattn.ops._rotary import rotary
from torch_pointattn.ops._search import farthest_point_sample, knn, radius_graph
from torch_pointattn.ops._softmax import edge_softmax
from torch_pointattn.ops._voxel_sample import voxel_sample
from torch_pointattn.ops._window_attention import window_attention
from torch_pointattn.ops._windows import Patches, Windows

__version__ = "0.3.0"

__all__ = [
    "Graph",
    "KernelMap",
    "Patches",
    "Windows",
    "batch_from_ptr",
    "connected_components",
    "curve_windows",
    "edge_aggregate",
    "edge_dot",
    "edge_softmax",
    "edge_table_aggregate",
    "edge_table_dot",
    "farthest_point_sample",
    "feed_forward",
    "generative_map",
    "grid_bias",
    "group",
    "index_mul",
    "interpolate",
    "knn",
    "linear_norm",
    "lovasz_softmax",
    "neighbor_attention",
    "pool",
    "pool_neighbors",
    "ptr_from_batch",
    "ptr_from_offset",
    "radius_graph",
    "relative_bins",
    "rotary",
    "sparse_conv",
    "stratified_graph",
    "strided_map",
    "submanifold_map",
    "unpool",
    "voxel_sample",
    "voxel_windows",
    "window_attention",
]


def __getattr__(name: str) -> _Any:
    """``compat`` and ``onnx`` load on first use."""
    if name not in ("compat", "onnx"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module(f"{__name__}.{name}")
