"""The part of ``pointops2.pointops`` that has no attention."""

from torch_pointattn.compat.pointops import (
    Aggregation,
    Interpolation,
    Subtraction,
    aggregation,
    interpolation,
    interpolation2,
    subtraction,
)
from torch_pointattn.compat.pointops2._points import (
    FurthestSampling,
    Grouping,
    KNNQuery,
    furthestsampling,
    grouping,
    knnquery,
    queryandgroup,
)

__all__ = [
    "Aggregation",
    "FurthestSampling",
    "Grouping",
    "Interpolation",
    "KNNQuery",
    "Subtraction",
    "aggregation",
    "furthestsampling",
    "grouping",
    "interpolation",
    "interpolation2",
    "knnquery",
    "queryandgroup",
    "subtraction",
]
