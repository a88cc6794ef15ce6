"""What sptr's layers pass to each other."""

import math
from typing import Any

from torch import Tensor


class SparseTrTensor:
    """Features, with ``query_indices`` of shape (N, 4): each point's cloud, then x, y and z."""

    def __init__(
        self,
        query_feats: Tensor,
        query_indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        key_feats: Tensor | None = None,
        value_feats: Tensor | None = None,
        key_indices: Tensor | None = None,
    ) -> None:
        self.query_feats = query_feats
        self.query_indices = query_indices
        self.spatial_shape = spatial_shape
        self.batch_size = batch_size
        self.key_feats = key_feats
        self.value_feats = value_feats
        self.key_indices = key_indices
        self.indice_dict: dict[Any, tuple[Any, ...]] = {}

    @property
    def spatial_size(self) -> Any:
        """The product of ``spatial_shape``."""
        return math.prod(self.spatial_shape)

    def find_indice_params(self, key: Any) -> tuple[Any, ...] | None:
        """Return what a layer with this ``indice_key`` has cached, or None."""
        return None if key is None else self.indice_dict.get(key)
