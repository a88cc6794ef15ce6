"""The sampling, searches and grid of torch_cluster 1.6."""

from typing import Any, NoReturn

from torch_pointattn.compat._aliases import unserved
from torch_pointattn.compat.torch_cluster._points import (
    fps,
    grid_cluster,
    knn,
    knn_graph,
    nearest,
    radius,
    radius_graph,
)

__version__ = "1.6.3"
__getattr__ = unserved(__name__)
__all__ = ["fps", "grid_cluster", "knn", "knn_graph", "nearest", "radius", "radius_graph"]


def graclus_cluster(*args: Any, **kwargs: Any) -> NoReturn:
    """PyTorch Geometric imports this name wherever it finds torch_cluster."""
    raise NotImplementedError("torch_cluster.graclus_cluster is not served by torch_pointattn")
