"""Pointcept's pointops. ``offset`` holds the end of each cloud, and -1 is a missing neighbour.

Where a function and a submodule share a name, the attribute is the function.
"""

from torch_pointattn.compat.pointops._C import (
    attention_fusion_step_backward_cuda,
    attention_fusion_step_forward_cuda,
    attention_relation_step_backward_cuda,
    attention_relation_step_forward_cuda,
)
from torch_pointattn.compat.pointops.aggregation import Aggregation, aggregation
from torch_pointattn.compat.pointops.attention import (
    AttentionFusionStep,
    AttentionRelationStep,
    attention_fusion_step,
    attention_relation_step,
)
from torch_pointattn.compat.pointops.grouping import Grouping, grouping, grouping2
from torch_pointattn.compat.pointops.interpolation import (
    Interpolation,
    interpolation,
    interpolation2,
)
from torch_pointattn.compat.pointops.query import (
    BallQuery,
    KNNQuery,
    RandomBallQuery,
    ball_query,
    knn_query,
    random_ball_query,
)
from torch_pointattn.compat.pointops.sampling import FarthestPointSampling, farthest_point_sampling
from torch_pointattn.compat.pointops.subtraction import Subtraction, subtraction
from torch_pointattn.compat.pointops.utils import (
    ball_query_and_group,
    batch2offset,
    knn_query_and_group,
    offset2batch,
    query_and_group,
)

__all__ = [
    "Aggregation",
    "AttentionFusionStep",
    "AttentionRelationStep",
    "BallQuery",
    "FarthestPointSampling",
    "Grouping",
    "Interpolation",
    "KNNQuery",
    "RandomBallQuery",
    "Subtraction",
    "aggregation",
    "attention_fusion_step",
    "attention_fusion_step_backward_cuda",
    "attention_fusion_step_forward_cuda",
    "attention_relation_step",
    "attention_relation_step_backward_cuda",
    "attention_relation_step_forward_cuda",
    "ball_query",
    "ball_query_and_group",
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "grouping2",
    "interpolation",
    "interpolation2",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
    "query_and_group",
    "random_ball_query",
    "subtraction",
]
