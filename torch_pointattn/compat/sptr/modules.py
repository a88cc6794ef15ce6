"""sptr's attention layer."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torch_pointattn._parameters import init_table, reset_children
from torch_pointattn.compat._adapter import adapter
from torch_pointattn.compat.sptr._attention import sparse_self_attention
from torch_pointattn.compat.sptr._layout import complaint_about, real
from torch_pointattn.compat.sptr._tensor import SparseTrTensor
from torch_pointattn.compat.sptr.position_embedding import PositionEmbeddingCoordsSine
from torch_pointattn.compat.sptr.utils import get_indices_params, to_3d_numpy
from torch_pointattn.ops._arguments import check, check_shape, expect, widened
from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._pool import group, pool
from torch_pointattn.ops._ptr import ptr_from_batch

__all__ = ["VarLengthMultiheadSA", "sparse_self_attention"]

_OPTIONS = "normalize_pos_enc", "gauss_scale", "rel_query", "rel_key", "rel_value", "quant_size"


class VarLengthMultiheadSA(nn.Module):
    """Attention within cubic windows, between the linear layers ``q``, ``k``, ``v`` and ``proj``.

    ``pe_type`` chooses the position encoding, with its options in ``kwargs``:

    - ``"sine"`` and ``"fourier"`` (``normalize_pos_enc``, ``gauss_scale``) add an embedding to the
      query and key features. The clouds' ids must ascend without gaps.
    - ``"contextual"`` (``rel_query``, ``rel_key``, ``rel_value``, ``quant_size``) holds three
      tables but, like sptr, never applies them.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        indice_key: Any,
        window_size: Any,
        shift_win: bool = False,
        pe_type: str = "none",
        dropout: float = 0.0,
        qk_scale: float | None = None,
        qkv_bias: bool = True,
        algo: str = "native",
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(
                f"VarLengthMultiheadSA: num_heads must divide embed_dim, got {num_heads} and "
                f"{embed_dim}"
            )
        if complaint := complaint_about(pe_type):
            raise ValueError(f"VarLengthMultiheadSA: {complaint}")
        if unknown := sorted(kwargs.keys() - _OPTIONS):
            raise ValueError(
                f"VarLengthMultiheadSA: the options are {', '.join(_OPTIONS)}, got {unknown[0]}"
            )
        self.embed_dim, self.num_heads, self.indice_key = embed_dim, num_heads, indice_key
        self.window_size, self.shift_win = to_3d_numpy(window_size), shift_win
        self.pe_type, self.scale = pe_type, qk_scale or (embed_dim // num_heads) ** -0.5
        if pe_type == "contextual":
            self._add_tables(kwargs)
        elif pe_type in ("sine", "fourier"):
            self.pos_enc = PositionEmbeddingCoordsSine(
                normalize=kwargs.get("normalize_pos_enc", True),
                pos_type=pe_type,
                d_pos=embed_dim,
                gauss_scale=kwargs.get("gauss_scale", 1.0),
            )
        self.q, self.k, self.v = (nn.Linear(embed_dim, embed_dim, qkv_bias) for _ in range(3))
        self.proj, self.proj_drop = nn.Linear(embed_dim, embed_dim), nn.Dropout(dropout)

    def reset_parameters(self) -> None:
        """Draw all parameters anew, those of the linear layers too."""
        for table in self.parameters(recurse=False):
            init_table(table)
        reset_children(self)

    def _add_tables(self, options: dict[str, Any]) -> None:
        kinds = "query", "key", "value"
        if "quant_size" not in options or not all(options.get(f"rel_{kind}") for kind in kinds):
            raise ValueError(
                "VarLengthMultiheadSA: pe_type='contextual' needs quant_size, and rel_query, "
                f"rel_key and rel_value all true, got {options}"
            )
        self.rel_query = self.rel_key = self.rel_value = True
        self.quant_size = to_3d_numpy(options["quant_size"])
        bins = [int((self.window_size[a] + 1e-4) / self.quant_size[a]) for a in range(2)]
        if bins[0] != bins[1] or bins[0] < 1:
            raise ValueError(
                "VarLengthMultiheadSA: quant_size must cut window_size into equally many bins "
                f"along x and y, got {bins}"
            )
        self.quant_grid_length = bins[0]
        for kind in kinds:
            table = torch.empty(
                2 * bins[0] - 1, 3, self.num_heads, self.embed_dim // self.num_heads
            )
            init_table(table)
            self.register_parameter(f"relative_pos_{kind}_table", nn.Parameter(table))
        warnings.warn(
            "VarLengthMultiheadSA never applies its position tables, so that sptr's checkpoints "
            "give the same outputs; torch_pointattn.nn.WindowAttention does apply them",
            stacklevel=1,
        )

    def forward(self, sptr_tensor: SparseTrTensor) -> SparseTrTensor:
        """Return the attended features in a new tensor, whose cache is empty."""
        query, indices = sptr_tensor.query_feats, sptr_tensor.query_indices
        key = query if sptr_tensor.key_feats is None else sptr_tensor.key_feats
        value = query if sptr_tensor.value_feats is None else sptr_tensor.value_feats
        pairs, embedding = self._geometry(sptr_tensor, key, value)
        if embedding is not None:
            query, key = query + embedding.to(query.dtype), key + embedding.to(key.dtype)
        projected = self.q(query) * self.scale, self.k(key), self.v(value)
        q, k, v = (torch.unflatten(widened(x), 1, (self.num_heads, -1)) for x in projected)
        out = sparse_self_attention(q, k, v, indices[:, 1:], *pairs)
        out = self.proj_drop(self.proj(out.flatten(1).to(projected[2].dtype)))
        return SparseTrTensor(out, indices, sptr_tensor.spatial_shape, sptr_tensor.batch_size)

    @adapter({"batch": "query_indices[:, 0]"}, keep_types=True, name="VarLengthMultiheadSA")
    def _geometry(
        self, x: SparseTrTensor, key: Tensor, value: Tensor
    ) -> tuple[tuple[Any, ...], Tensor | None]:
        """Check the input, and return its cache entry and its embedding."""
        check("query_feats", x.query_feats, ("N", self.embed_dim), x.query_feats)
        check("key_feats", key, tuple(x.query_feats.shape), x.query_feats)
        check("value_feats", value, tuple(x.query_feats.shape), x.query_feats)
        check_shape("query_indices", x.query_indices, (key.shape[0], 4), key)
        if x.key_indices is not None and x.key_indices is not x.query_indices:
            check_shape("key_indices", x.key_indices, (key.shape[0], 4), key)
            expect(x.key_indices == x.query_indices, "key_indices must equal query_indices")
        batch, xyz = x.query_indices[:, 0].long(), x.query_indices[:, 1:]
        entry = x.find_indice_params(self.indice_key)
        if entry is None:
            pairs = get_indices_params(xyz, batch, self.window_size, self.shift_win)
            entry = x.indice_dict[self.indice_key] = (*pairs, self.window_size, self.shift_win)
        else:
            sizes = (
                torch.as_tensor(size, device="cpu").float() for size in (entry[6], self.window_size)
            )
            expect(
                torch.eq(*sizes) & (bool(entry[7]) == bool(self.shift_win)),
                f"indice_key {self.indice_key} was cached with another window_size or shift_win",
            )
        if self.pe_type not in ("sine", "fourier"):
            return entry, None
        xyz, points = real(xyz), torch.arange(xyz.shape[0], device=xyz.device)
        clouds = Graph(ptr_from_batch(batch, xyz.shape[0]), points)
        low, high = group(pool(torch.stack([-xyz, xyz], 1), clouds, "max"), batch).unbind(1)
        return entry, self.pos_enc(xyz[:, None], input_range=[-low, high])[:, :, 0]
