"""The operators in stock PyTorch, short enough to check by eye.

They serve the tests, the benchmarks and the self-check, and are never a fallback.
They assume valid input.
"""

from torch_pointattn.reference._attention import neighbor_attention
from torch_pointattn.reference._edge import (
    edge_aggregate,
    edge_dot,
    edge_softmax,
    edge_table_aggregate,
    edge_table_dot,
    index_mul,
)
from torch_pointattn.reference._grid import grid_bias
from torch_pointattn.reference._legacy import (
    attention_fusion_step,
    attention_relation_step,
    attention_step2_with_rel_pos_value_v2,
    dot_prod_with_idx_v3,
    fuse_all_2d,
    index_mul_2d,
    relative_positioning_2d,
    relative_positioning_3d,
)
from torch_pointattn.reference._ptr import batch_from_ptr, ptr_from_batch, ptr_from_offset

__all__ = [
    "attention_fusion_step",
    "attention_relation_step",
    "attention_step2_with_rel_pos_value_v2",
    "batch_from_ptr",
    "dot_prod_with_idx_v3",
    "edge_aggregate",
    "edge_dot",
    "edge_softmax",
    "edge_table_aggregate",
    "edge_table_dot",
    "fuse_all_2d",
    "grid_bias",
    "index_mul",
    "index_mul_2d",
    "neighbor_attention",
    "ptr_from_batch",
    "ptr_from_offset",
    "relative_positioning_2d",
    "relative_positioning_3d",
]
