"""sptr's whole attention, as one call of the fused kernel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_pointattn.compat._adapter import adapter
from torch_pointattn.compat.sptr._layout import complaint_about, on_host, our_table, real
from torch_pointattn.ops._arguments import check, check_shape
from torch_pointattn.ops._errors import bad_argument, call
from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._neighbor_attention import neighbor_attention
from torch_pointattn.ops._partition import bins_in_window, relative_bins
from torch_pointattn.ops._pool import group
from torch_pointattn.ops._windows import positions_in


@adapter(
    {
        "q": "query",
        "k": "key",
        "v": "value",
        "ptr": "index_0_offsets",
        "index": "index_1",
        "order": "sort_idx",
        "table_q": "relative_pos_query_table",
        "table_k": "relative_pos_key_table",
        "table_v": "relative_pos_value_table",
    }
)
def sparse_self_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    xyz: Tensor,
    index_0: Tensor,
    index_0_offsets: Tensor,
    n_max: Any,
    index_1: Tensor,
    index_1_offsets: Tensor,
    sort_idx: Tensor,
    window_size: Any,
    shift_win: bool,
    pe_type: str = "none",
    rel_query: bool = False,
    rel_key: bool = False,
    rel_value: bool = False,
    quant_size: Any = None,
    quant_grid_length: int | None = None,
    relative_pos_query_table: Tensor | None = None,
    relative_pos_key_table: Tensor | None = None,
    relative_pos_value_table: Tensor | None = None,
    split_func: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """Attend over the pairs of ``get_indices_params``, without scaling ``query``.

    With ``pe_type="contextual"``, the first two tables apply if ``rel_query`` and ``rel_key`` are
    both set, and the third if ``rel_value`` is. A pair's rows are the differences of its bins plus
    ``quant_grid_length - 1``, which ``split_func(xyz[sort_idx], index_0, index_1, rows)`` may
    replace. They are clamped to the table.

    Returns:
        ``(N, H, D)``, in the points' own order like the inputs.
    """
    check("query", query, ("N", "H", "D"), query)
    check("key", key, tuple(query.shape), query)
    check("value", value, tuple(query.shape), query)
    check_shape("sort_idx", sort_idx, (query.shape[0],), query)
    if complaint := complaint_about(pe_type):
        raise bad_argument(complaint)
    place = positions_in(sort_idx)

    tables: dict[str, Any] = {}
    if pe_type == "contextual" and rel_query and rel_key:
        tables["table_q"] = our_table("relative_pos_query_table", relative_pos_query_table, query)
        tables["table_k"] = our_table("relative_pos_key_table", relative_pos_key_table, query)
    if pe_type == "contextual" and rel_value:
        tables["table_v"] = our_table("relative_pos_value_table", relative_pos_value_table, query)

    graph = Graph(index_0_offsets, index_1)
    if tables:
        if quant_grid_length is None:
            raise bad_argument("quant_grid_length must be given with tables, got None")
        check_shape("xyz", xyz, (query.shape[0], 3), query)
        sizes = on_host("window_size", window_size), on_host("quant_size", quant_size)
        bins = bins_in_window(real(xyz), sort_idx, *sizes, 0.5 if shift_win else 0.0)
        middle = quant_grid_length - 1
        rows = next(iter(tables.values())).shape[1]
        if split_func is None:
            graph = relative_bins(bins, graph, rows / 2, 1.0, queries=bins + (middle - rows / 2))
        else:
            check_shape("index_0", index_0, tuple(index_1.shape), query)
            rel = call(group, {"index": "index_0"}, bins + middle, index_0) - group(bins, index_1)
            ordered = xyz.index_select(0, sort_idx)
            rel = split_func(ordered, index_0.long(), index_1.long(), rel.float()).detach()
            check_shape("the result of split_func", rel, (index_1.shape[0], "A"), query)
            graph = Graph(graph.ptr, index_1, rel.clamp(0, min(2 * middle + 1, rows - 1)).int())

    q, k, v = (group(x, sort_idx) for x in (query, key, value))
    return group(neighbor_attention(q, k, v, graph, scale=1.0, **tables), place)
