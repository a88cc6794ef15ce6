"""The table of samples. Every generic test crosses it with devices and dtypes."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

from torch_pointattn import reference
from torch_pointattn.reference._edge import look_up
from torch_pointattn.testing.compare import (
    TOLERANCE,
    differentiable,
    find_operator,
    find_reference,
    output_and_gradients,
    place,
    relative_error,
)
from torch_pointattn.testing.inputs import OPERATORS, TERMS, Sizes, draw_arguments

GRID = ("grid_bias", "relative_positioning_2d", "relative_positioning_3d", "fuse_all_2d")
PTR = ("ptr_from_offset", "ptr_from_batch", "batch_from_ptr")
TABLE = (
    "edge_table_dot",
    "edge_table_aggregate",
    "dot_prod_with_idx_v3",
    "attention_step2_with_rel_pos_value_v2",
)
NATIVE_EDGE = ("edge_dot", "edge_aggregate", "edge_table_dot", "edge_table_aggregate")
WINDOWS = ("window_attention",)
CONV = ("sparse_conv",)
DENSE = ("feed_forward", "linear_norm")
ROWS = (*DENSE, "rotary")
LISTS = tuple(name for name in OPERATORS if name not in GRID + WINDOWS + CONV + ROWS)
FLOATING = tuple(name for name in OPERATORS if name not in PTR)
EDGE = tuple(name for name in LISTS if name not in PTR)
ATTENTION = ("neighbor_attention",)
POOLING = ("group", "pool", "unpool", "interpolate", "subtraction", "aggregation")
NATIVE = (*NATIVE_EDGE, *ATTENTION, *WINDOWS, *CONV, *POOLING, "edge_softmax", "index_mul")

DTYPES = [pytest.param(dtype, id=str(dtype).removeprefix("torch.")) for dtype in TOLERANCE]

# Small enough for numerical derivatives.
TINY = Sizes(
    queries=4,
    keys=3,
    edges=9,
    heads=2,
    channels=2,
    table_rows=3,
    missing=True,
    period=3,
    batch=2,
    q_shape=(2, 1, 2),
    k_shape=(1, 2, 3),
    mask=None,
    kernel=(3, 1, 3),
    hidden=3,
)


def every_other(x):
    return x.repeat_interleave(2, -1)[..., ::2]


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def projection_slice(x):
    return torch.stack([x, x, x], 1)[:, 1]


def expanded_row(x):
    return x[:1].expand(x.shape) if x.is_floating_point() else x


def misaligned(x, by=1):
    return torch.cat([x.new_zeros(by), x.flatten()])[by:].view(x.shape)


@dataclass(frozen=True)
class Sample:
    operator: str
    sizes: Sizes
    layout: Callable = lambda x: x

    @property
    def function(self):
        return find_operator(self.operator)

    @property
    def formula(self):
        return find_reference(self.operator)

    @property
    def overload(self):
        return getattr(torch.ops.torch_pointattn, self.operator).default

    def arguments(self, device, dtype=torch.float32):
        def lay_out(x):
            return self.layout(x.detach()).requires_grad_(x.requires_grad)

        args = place(draw_arguments(self.operator, self.sizes), device, dtype)
        return tree_map_only(torch.Tensor, lay_out, args)

    def expected(self, args):
        """The reference's output and gradients, in float64 on the CPU."""
        return output_and_gradients(self.formula, place(args, "cpu", torch.float64))


def _rows():
    """Yield (name, operators, changes to the default sizes, and perhaps a layout)."""
    yield "typical", OPERATORS, {}
    for layout in (every_other, transposed, projection_slice, expanded_row, misaligned):
        yield layout.__name__, OPERATORS, {}, layout

    yield "no_edges", LISTS, dict(edges=0)
    yield "no_points", LISTS + WINDOWS + CONV + ROWS, dict(queries=0, keys=0, edges=0)
    yield "no_heads", NATIVE, dict(heads=0)
    yield "no_channels", NATIVE, dict(channels=0)
    yield "one_edge", LISTS, dict(queries=1, keys=1, edges=1)
    yield "empty_rows", LISTS, dict(queries=5000, edges=90)
    yield "int64", LISTS + WINDOWS, dict(index_dtype=torch.int64, rel_dtype=torch.int64)
    yield "shuffled", EDGE, dict(order="shuffled", edges=3001)
    yield "many_edges", LISTS, dict(queries=1500, keys=1100, edges=40_003)
    yield "many_rows", (*PTR, "edge_softmax"), dict(queries=90_001, edges=70_003)
    yield "one_long_row", LISTS, dict(order="one_row", edges=30_001)
    yield "one_popular_key", EDGE, dict(order="one_key", queries=700, edges=5003)
    yield "missing", NATIVE_EDGE + ATTENTION + POOLING, dict(missing=True, edges=2003)
    yield "only_missing", NATIVE_EDGE + ATTENTION + POOLING, dict(keys=0)
    for heads, channels in (
        (1, 1),
        (4, 8),
        (3, 2),
        (2, 24),
        (5, 7),
        (1, 32),
        (24, 16),
        (3, 64),
        (2, 300),
    ):
        yield f"{heads}x{channels}", NATIVE, dict(heads=heads, channels=channels)

    yield (
        "uint8_rel",
        TABLE + ATTENTION + WINDOWS,
        dict(rel_dtype=torch.uint8, table_rows=256, edges=2003),
    )
    for axes, rows in ((1, 1), (2, 64), (3, 255), (9, 5), (64, 2), (3, 257), (2, 5000)):
        yield f"table_{axes}x{rows}", TABLE, dict(axes=axes, table_rows=rows, missing=True)

    yield from _attention_rows()
    yield from _window_rows()
    yield from _conv_rows()
    yield from _dense_rows()

    yield "wide", POOLING, dict(heads=1, channels=1100)
    for period in (1, 4, 5, 48, 64):
        yield f"period_{period}", ["aggregation"], dict(period=period, missing=True)
    yield "long_rows", ["pool"], dict(queries=12, keys=900, edges=5003, missing=True)

    for mask in (None, "QK", "B1K", "BQ1", "K", "111"):
        yield f"mask_{mask}", GRID, dict(mask=mask)
    yield "one_axis", ["grid_bias"], dict(axes=1, q_shape=(9,), k_shape=(1100,), mask=None)
    yield "no_batch", GRID, dict(batch=0)
    yield "no_keys", GRID, dict(k_shape=(2, 0, 3))
    yield "no_queries", GRID, dict(q_shape=(2, 0, 3))
    yield "one_cell", GRID, dict(q_shape=(1, 1, 1), k_shape=(1, 1, 1), mask=None)
    for k_shape in ((2, 3, 7), (4, 16, 16), (1, 32, 32), (2, 5, 24), (2, 3, 272), (3, 70, 1)):
        name = "keys_" + "x".join(map(str, k_shape))
        yield name, GRID, dict(k_shape=k_shape, mask=None)
    yield "long_masked_lines", GRID, dict(k_shape=(2, 2, 53))


def _attention_rows():
    """Between them, these reach each way of reading tables, and each size of a CUDA team."""
    vectors = ("table_q", "table_k", "table_v")
    for name, changes in {
        "plain": dict(terms=(), missing=True),
        "biases": dict(terms=("table_bias", "bias"), missing=True),
        "cubic": dict(terms=vectors, table_rows=47, edges=2003, missing=True),
        "scale": dict(scale=-0.37),
        "no_keys": dict(keys=0, edges=0),
        "no_queries": dict(queries=0, edges=0),
        "no_table_rows": dict(table_rows=0, edges=0),
        "long_rows": dict(queries=40, keys=300, edges=10_300, missing=True),
        "wide_long_rows": dict(queries=3, edges=1200, heads=2, channels=132),
        "wide_plain": dict(terms=(), heads=1, channels=200),
        "many_heads": dict(heads=150, channels=4),
        "near_keys": dict(queries=3000, edges=70_003, table_rows=64, falloff=0.6),
        "near_keys_wide": dict(queries=500, edges=9003, table_rows=32, channels=96, falloff=1),
        "near_keys_bias": dict(queries=900, edges=30_003, falloff=8, terms=("table_bias",)),
        "short_rows": dict(queries=12_000, keys=9000, edges=30_000, heads=12, terms=vectors),
        "middling_rows": dict(queries=6000, edges=36_000, heads=12, channels=8, terms=()),
        "popular_key": dict(order="one_key", queries=2000, keys=900, edges=20_003, missing=True),
        "table_1x1": dict(axes=1, table_rows=1, terms=vectors[1:]),
        "long_bias_table": dict(table_rows=40_000, heads=1, edges=2003, terms=("table_bias",)),
    }.items():
        yield name, ATTENTION, changes
    for axes, rows, channels in (
        (1, 5, 16),
        (2, 64, 16),
        (3, 64, 16),
        (3, 64, 32),
        (3, 64, 64),
        (3, 64, 96),
        (2, 90, 100),
        (3, 16, 128),
        (3, 128, 16),
        (4, 32, 16),
        (9, 64, 16),
        (2, 5000, 16),
    ):
        changes = dict(axes=axes, table_rows=rows, channels=channels, edges=2003, missing=True)
        yield f"table_{axes}x{rows}x{channels}", ATTENTION, changes


def _window_rows():
    """Between them, these reach each CUDA kernel, and each reason to leave a tuned one."""
    mixed, bias = (3, 0, 1, 70, 16, 1, 1, 200, 5, 64, 0, 31), ("table_bias",)
    for name, changes in {
        "no_windows": dict(windows=()),
        "no_table_rows": dict(windows=(0,), table_rows=0),
        "scale": dict(scale=-0.37),
        "tiny_windows": dict(windows=(1, 2, 5, 3) * 700, table_rows=47, heads=2),
        "patches": dict(windows=(128,) * 5, table_rows=33, span=50, terms=bias),
        "large_window": dict(windows=(2, 530), heads=1, table_rows=15),
        "many_heads": dict(heads=150, channels=4),
        "near_keys": dict(windows=mixed, table_rows=47, falloff=0.6),
        "clamped": dict(windows=mixed, table_rows=8, span=20),
        "wide_plain": dict(windows=mixed, terms=(), heads=1, channels=200),
        "long_bias_table": dict(windows=mixed, table_rows=40_000, heads=1, terms=bias),
        "bias_of_two_axes": dict(windows=mixed, axes=2, table_rows=100, span=300, terms=bias),
        "one_table_row": dict(axes=1, table_rows=1, terms=("table_k", "table_v")),
        "bias_of_nine_axes": dict(windows=mixed, axes=9, terms=bias),
    }.items():
        yield name, WINDOWS, changes
    for channels in (16, 32, 64):
        for name, terms in {"plain": (), "bias": bias, "tables": Sizes.terms}.items():
            changes = dict(windows=mixed, channels=channels, heads=2, table_rows=47, terms=terms)
            yield f"mixed_{name}_{channels}", WINDOWS, changes
    vectors = TERMS[:3]
    for name, changes in {
        "cubic": dict(terms=vectors, table_rows=47),
        "cubic_48": dict(terms=vectors, table_rows=48),
        "cubic_5": dict(terms=vectors, table_rows=5),
        "cubic_64": dict(terms=vectors, table_rows=64),
        "cubic_clamped": dict(terms=vectors, table_rows=47, span=25),
        "image_32": dict(terms=("table_q",), axes=2, table_rows=63, channels=32),
        "image_64": dict(terms=("table_q",), axes=2, table_rows=27, channels=64),
        "cubic_spans": dict(terms=vectors, table_rows=47, span=34),  # by window, for three tiers
        "cubic_fine": dict(terms=vectors, table_rows=95, span=48),
        "cubic_finer": dict(terms=vectors, table_rows=65, span=50),
        "cubic_long": dict(terms=vectors, table_rows=159, span=24),
        "long_tables": dict(table_rows=700, span=300),
        # The general kernel takes over, with fewer tiles than the tensor cores have parts.
        "narrow_clamped": dict(axes=1, channels=4, span=40),
        "six_axes": dict(axes=6, table_rows=47),
        "bias_of_five_axes": dict(axes=5, terms=bias),
        "bias_129": dict(terms=bias, table_rows=129, span=100),
        **{f"tables_{channels}": dict(channels=channels) for channels in (96, 128)},
        **{f"bias_{channels}": dict(channels=channels, terms=bias) for channels in (96, 128)},
        **{
            f"plain_{channels}": dict(channels=channels, terms=()) for channels in (7, 18, 128, 260)
        },
    }.items():
        yield name, WINDOWS, dict(windows=mixed, heads=2) | changes
    for channels in (8, 16, 18, 32):
        changes = dict(windows=(700, 3, 300, 500), heads=1, channels=channels, terms=())
        yield f"large_plain_{channels}", WINDOWS, changes
    for channels in (16, 18, 64, 128):  # large enough for Hopper's feeders
        changes = dict(windows=(770, 800), heads=1, channels=channels, terms=())
        yield f"fed_plain_{channels}", WINDOWS, changes
    changes = dict(windows=(520, 40, 300), heads=2, channels=18, terms=(), borrowed=90)
    yield "packed_patches", WINDOWS, changes, projection_slice
    others = (5, 2, 0, 33, 90, 1, 0, 140, 1, 64, 0, 7)
    for kind, terms in {"plain": (), "bias": bias, "tables": Sizes.terms}.items():
        for name, changes in {
            "cross": dict(key_windows=others),
            "borrowed": dict(borrowed=11),
            "cross_borrowed": dict(key_windows=others, borrowed=40),
            "no_keys": dict(key_windows=(0,) * len(mixed)),
            "no_queries": dict(windows=(0,) * len(others), key_windows=others),
        }.items():
            yield f"{name}_{kind}", WINDOWS, dict(windows=mixed, heads=2, terms=terms) | changes
        for name, changes in {
            "shared_heads": dict(heads=6, key_heads=2),
            "wide_values": dict(heads=2, key_heads=1, channels=6, value_channels=24),
            "narrow_values": dict(value_channels=3),
        }.items():
            yield f"{name}_{kind}", ATTENTION + WINDOWS, dict(terms=terms) | changes
    half_aligned = partial(misaligned, by=4)
    yield "cubic_half_aligned", WINDOWS, dict(windows=mixed, terms=vectors), half_aligned
    for axes, rows in ((1, 3), (2, 63), (3, 64), (3, 65), (4, 32), (9, 17), (2, 5000)):
        changes = dict(windows=(9, 80, 2), axes=axes, table_rows=rows)
        yield f"table_{axes}x{rows}", WINDOWS, changes


def _conv_rows():
    """Between them, these reach each width of a block, with and without shared sums."""
    for name, changes in {
        "no_bias": dict(terms=()),
        "no_inputs": dict(channels=0, out_channels=5),
        "one_voxel": dict(queries=1),
        "one_tap": dict(queries=300, kernel=(1, 1, 1)),
        "flat_kernel": dict(queries=300, kernel=(1, 3, 5)),
        "stem": dict(queries=1500, kernel=(5, 5, 5), channels=6, out_channels=32),
        "one_repeated_voxel": dict(queries=700, order="one_key"),
        "many_voxels": dict(queries=40_003, channels=8, out_channels=8, terms=()),
        **{f"width_{c}": dict(queries=1100, channels=c, heads=1) for c in (32, 36, 54, 64, 128)},
        "width_200": dict(queries=300, channels=200, out_channels=130),
    }.items():
        yield name, CONV, changes
    for size, kind in product((2, 3), ("strided", "transposed")):
        changes = dict(queries=1100, kernel=(size,) * 3, stride=2, transposed=kind == "transposed")
        yield f"{kind}_{size}", CONV, changes
    for name, changes in {"generative": {}, "generative_back": dict(transposed=True)}.items():
        yield name, CONV, dict(queries=150, kernel=(3, 2, 3), stride=2, generative=True) | changes


def _dense_rows():
    """Between them, these reach each depth on the chip, and each reason to leave it."""
    for width in (7, 32, 36, 54, 64, 66, 128, 300):
        sizes = dict(queries=1100, channels=width, heads=1, hidden=4 * width)
        yield f"width_{width}", DENSE, sizes
        yield f"projection_{width}", DENSE[:1], sizes | dict(heads=3, hidden=None)
        yield f"batch_{width}", DENSE[1:], sizes | dict(norm="batch")
    yield "without_norm", DENSE, dict(norm="none")
    yield "one_row", ROWS, dict(queries=1)
    yield "no_outputs", DENSE, dict(out_channels=0)
    yield "many_rows", ROWS, dict(queries=70_003, heads=1)
    yield "batch_many_rows", DENSE[1:], dict(queries=70_003, heads=1, norm="batch")
    yield "many_wide_rows", DENSE, dict(queries=17_003, channels=128, heads=2, hidden=256)
    yield "long_rows", DENSE, dict(queries=70, channels=1030, out_channels=1100)
    yield "longer_rows", DENSE, dict(queries=70, channels=530, out_channels=2100)
    yield "some_heads", ["rotary"], dict(heads=9, key_heads=6)
    yield "long_heads", ["rotary"], dict(axes=11)


SAMPLES = {
    (operator, name): Sample(operator, replace(Sizes(), **changes), *layout)
    for name, operators, changes, *layout in _rows()
    for operator in operators
}
# With equal rows in x, the gradient of `distance` is zero and has no magnitude to compare with.
SAMPLES["interpolate", "expanded_row"] = Sample(
    "interpolate", Sizes(), lambda x: expanded_row(x) if x.dim() == 2 else x
)
# With equal rows in a weight, a LayerNorm after it would see nothing but rounding.
SAMPLES["linear_norm", "expanded_row"] = Sample("linear_norm", Sizes(norm="none"), expanded_row)
# The gradient of one before it would be a single sum, whose terms cancel to their rounding.
SAMPLES["feed_forward", "expanded_row"] = Sample("feed_forward", Sizes(norm="none"), expanded_row)
SAMPLES["feed_forward", "expanded_but_weights"] = Sample(
    "feed_forward",
    Sizes(),
    lambda x: expanded_row(x) if x.shape[0] == Sizes.queries or x.dim() == 1 else x,
)
SAMPLES |= {
    (operator, f"{reduce}_{name}"): replace(sample, sizes=replace(sample.sizes, reduce=reduce))
    for (operator, name), sample in SAMPLES.items()
    for reduce in ("max", "min", "sum")
    if operator == "pool"
}


def samples(*names, operators=OPERATORS):
    """Parametrise ``sample`` over the rows with these names, or over all."""
    chosen = {
        f"{operator}-{name}": sample
        for (operator, name), sample in SAMPLES.items()
        if operator in operators and (not names or name in names)
    }
    return pytest.mark.parametrize("sample", chosen.values(), ids=chosen.keys())


def assert_matches(actual, expected, dtype):
    assert len(actual) == len(expected)
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.shape == theirs.shape
        tolerance = TOLERANCE[dtype] if theirs.is_floating_point() else 0
        error = relative_error(ours, theirs)
        assert error <= tolerance, f"result {position} is off by {error:.2e} of its magnitude"


def assert_rows_match(sample, args, grad):
    """Each row of a table's gradient is within 1e-3 of the summed magnitudes of its own terms."""

    def gradients(function, args):
        out = function(*args)
        return torch.autograd.grad(out, differentiable(args), grad.to(out))

    def look_up_for_magnitudes(table, rel):
        tables.add(table.untyped_storage().data_ptr())
        terms = look_up(table, rel) + 0
        terms.register_hook(torch.abs)
        return terms

    wide, tables = place(args, grad.device, torch.float64), set()
    with contextlib.ExitStack() as patches:
        for module in (reference._attention, reference._edge, reference._legacy):
            patches.enter_context(mock.patch.object(module, "look_up", look_up_for_magnitudes))
        magnitudes = gradients(sample.formula, wide)
    results = gradients(sample.function, args), gradients(sample.formula, wide), magnitudes
    channels = {"dot_prod_with_idx_v3": 2, "attention_step2_with_rel_pos_value_v2": 2}
    for leaf, ours, exact, bound in zip(differentiable(wide), *results, strict=True):
        if leaf.untyped_storage().data_ptr() in tables:
            error, axis = (ours - exact).abs(), channels.get(sample.operator, 3)
            if leaf.dim() == 4:
                error, bound = error.amax(axis), bound.amax(axis)
            assert (error <= 1e-3 * bound).all(), f"{(error / bound).nan_to_num().max():.1e}"
    assert tables


def raises(operator, message):
    return pytest.raises(RuntimeError, match="^" + re.escape(f"{operator}: {message}"))
