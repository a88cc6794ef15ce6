"""SparseTransformer's sptr: attention within windows whose pairs are listed."""

from torch_pointattn.compat.sptr._attention import sparse_self_attention
from torch_pointattn.compat.sptr._tensor import SparseTrTensor
from torch_pointattn.compat.sptr.functional import (
    AttentionStep1,
    AttentionStep2,
    AttentionStep2WithRelPosValue,
    DotProdWithIdx,
    DotProdWithIdxAll,
    PrecomputeAll,
    attention_step1,
    attention_step2,
    attention_step2_with_rel_pos_value,
    dot_prod_with_idx,
    dot_prod_with_idx_all,
    precompute_all,
)
from torch_pointattn.compat.sptr.modules import VarLengthMultiheadSA
from torch_pointattn.compat.sptr.position_embedding import (
    PositionEmbeddingCoordsSine,
    shift_scale_points,
)
from torch_pointattn.compat.sptr.utils import (
    get_indices_params,
    grid_sample,
    scatter_softmax_csr,
    to_3d_numpy,
)

__all__ = [
    "AttentionStep1",
    "AttentionStep2",
    "AttentionStep2WithRelPosValue",
    "DotProdWithIdx",
    "DotProdWithIdxAll",
    "PositionEmbeddingCoordsSine",
    "PrecomputeAll",
    "SparseTrTensor",
    "VarLengthMultiheadSA",
    "attention_step1",
    "attention_step2",
    "attention_step2_with_rel_pos_value",
    "dot_prod_with_idx",
    "dot_prod_with_idx_all",
    "get_indices_params",
    "grid_sample",
    "precompute_all",
    "scatter_softmax_csr",
    "shift_scale_points",
    "sparse_self_attention",
    "to_3d_numpy",
]
