"""Attention in two steps, over edges from ``index_target`` to ``index_refer`` in any order."""

from torch import Tensor

from torch_pointattn.compat._adapter import adapter, with_apply
from torch_pointattn.ops._registration import ops


@adapter()
def attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """Return (E, H): ``(query[i] * weight) . key[j]``."""
    return ops.attention_relation_step(query, key, weight, index_target, index_refer)


@adapter()
def attention_fusion_step(
    weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """Return each query's sum of ``weight[e] * value[j]``, in the shape of ``value``."""
    return ops.attention_fusion_step(weight, value, index_target, index_refer)


AttentionRelationStep = with_apply("AttentionRelationStep", attention_relation_step)
AttentionFusionStep = with_apply("AttentionFusionStep", attention_fusion_step)
