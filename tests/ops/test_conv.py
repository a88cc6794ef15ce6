"""Sparse convolution against hand-worked cases, spconv's recorded results and dense convolution."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import torch_pointattn as pa
from benchmarks.scans import scan_voxels
from tests.helpers.assertions import check
from tests.helpers.samples import DTYPES, SAMPLES, assert_matches, raises, samples
from torch_pointattn.ops._conv import _weight_grad
from torch_pointattn.ops._kernel_map import tensors_of
from torch_pointattn.testing.compare import identical, output_and_gradients, place

RECORDING = dict(np.load(Path(__file__).parents[1] / "data" / "models_golden.npz"))
RECORDED = [case for case in json.loads(str(RECORDING["cases"])) if case["model"] == "spconv"]


def along_x(values, device):
    return functional.pad(torch.tensor(values, device=device)[:, None], (0, 2))


def column(values, device):
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None].requires_grad_()


def taps(values, device):
    return torch.tensor(values, dtype=torch.float32, device=device).view(1, -1, 1, 1, 1)


def convolve(xs, feat, device, ptr=None):
    kernel_map = pa.submanifold_map(along_x(xs, device), (3, 1, 1), ptr)
    return pa.sparse_conv(feat, taps([1, 10, 100], device), kernel_map).flatten()


def test_repeated_voxels(device):
    feat = column([1, 2, 4], device)
    out = convolve([0, 0, 1], feat, device)
    assert out.tolist() == [410, 420, 41]
    assert torch.autograd.grad(out.sum(), feat)[0].flatten().tolist() == [11, 10, 210]


def test_repeated_voxels_across_a_stride(device):
    kernel_map, *_ = pa.strided_map(along_x([1, 0, 1], device), (2, 1, 1), 2)
    fine, coarse, weight = column([1, 2, 4], device), column([3], device), taps([1, 10], device)
    down = pa.sparse_conv(fine, weight, kernel_map)
    up = pa.sparse_conv(coarse, weight, kernel_map, transposed=True)
    (down + up.sum()).backward()
    results = [x.flatten().tolist() for x in (down, fine.grad, up, coarse.grad)]
    assert results == [[12], [10, 1, 0], [30, 3, 30], [21]]


def test_negative_voxels(device):
    feat = column([1, 2, 3], device)
    assert convolve([-1, 0, 1], feat, device).tolist() == [210, 321, 32]
    kernel_map, voxels, _ = pa.strided_map(along_x([-1, 0, 1], device), (2, 1, 1), 2)
    assert voxels[:, 0].tolist() == [-1, 0]
    assert pa.sparse_conv(feat, taps([1, 1], device), kernel_map).flatten().tolist() == [1, 5]


@pytest.mark.parametrize("ends", [(0, 2047), (-(2**30), 2**30 - 1)])
def test_large_extents(ends, device):
    xs, ptr = [ends[0], ends[1] - 1, ends[1]] * 2, torch.tensor([0, 3, 6], device=device)
    assert convolve(xs, column([1, 2, 3] * 2, device), device, ptr).tolist() == [10, 320, 32] * 2
    check("strided_map", device, along_x(xs, "cpu"), 3, 1, ptr.cpu(), padding=2**20, dilation=2**19)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("trains", [True, False])
def test_layer_under_autocast(trains, dtype, device):
    layer = pa.nn.SubmanifoldConv(1, 1, (3, 1, 1), bias=False).to(device).train(trains)
    layer.load_state_dict({"weight": taps([1, 10, 100], device)})
    with torch.autocast(device, dtype):
        out = layer(column([1, 2], device), layer.map(along_x([0, 1], device)))
    assert (out.dtype, out.flatten().tolist()) == (dtype, [210, 21])


@samples("width_64", "stem", "transposed_3", operators=["sparse_conv"])
def test_float32_weight_gets_a_float32_gradient(sample, device):
    x, weight, *route, bias = sample.arguments(device, torch.bfloat16)
    args = x, *place([weight], device, torch.float32), *route, *place([bias], device, torch.float32)
    actual, expected = output_and_gradients(sample.function, args), sample.expected(args)
    assert [result.dtype for result in actual] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert_matches(actual[:2], expected[:2], torch.bfloat16)
    assert_matches(actual[2:], expected[2:], torch.float32)


def test_weight_gradient_is_exact_entry_by_entry(device):
    """The channels differ by many orders of magnitude."""
    sample = SAMPLES["sparse_conv", "many_voxels"]
    x, weight, *rest = sample.arguments(device)
    x = x.detach() * torch.logspace(-12, 12, x.shape[1], device=device)
    grad = torch.randn(len(x), len(weight), generator=torch.Generator().manual_seed(0)).to(device)
    wide = weight.detach().double().requires_grad_()
    (ours,) = torch.autograd.grad(sample.function(x, weight, *rest), weight, grad)
    exact, magnitudes = (
        torch.autograd.grad(sample.formula(f(x.double()), wide, *rest), wide, f(grad.double()))[0]
        for f in (torch.clone, torch.abs)
    )
    assert ((ours - exact).abs() <= 1e-5 * magnitudes).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [6, 64])
def test_non_finite_row_reaches_only_its_neighbours(channels, dtype, device):
    x = torch.ones(100, channels, dtype=dtype, device=device)
    x[0], x[50] = torch.nan, torch.inf
    kernel_map = pa.submanifold_map(along_x(range(100), device), 3)
    out = pa.sparse_conv(x, x.new_ones(40, 3, 3, 3, channels), kernel_map)
    assert (~out.isfinite()).any(1).nonzero().flatten().tolist() == [0, 1, 49, 50, 51]


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: str(case["layers"][-1]))
def test_spconv_recording(case, device):
    def load(key):
        return torch.tensor(RECORDING[key], device=device)

    x, indices = load(case["inputs"]["feat"]), load(case["inputs"]["indices"])
    ptr, sites = pa.ptr_from_batch(indices[:, 0], 2), indices
    for number, (kind, options) in enumerate(case["layers"]):
        weight, bias = (load(case["state"][f"{number}.{name}"]) for name in ("weight", "bias"))
        size, dilation = options["kernel_size"], options.get("dilation", 1)
        if kind == "SubMConv3d":
            kernel_map = pa.submanifold_map(indices[:, 1:], size, ptr, dilation=dilation)
            if size == 1:  # spconv reads such a weight's memory as (C_in, C_out).
                weight = weight.view(x.shape[1], -1).T.reshape(weight.shape)
        elif kind == "SparseConv3d":
            sizes = dict(padding=options.get("padding", 0), shape=case["shape"])
            kernel_map, voxels, ends = pa.strided_map(
                indices[:, 1:], size, options["stride"], ptr, **sizes
            )
            sites = torch.cat([pa.batch_from_ptr(ends, len(voxels))[:, None], voxels], 1)
        else:
            sites = indices
        x = pa.sparse_conv(x, weight, kernel_map, bias, transposed=kind == "SparseInverseConv3d")

    theirs = {tuple(site): row for row, site in enumerate(load(case["output_indices"]).tolist())}
    rows = [theirs.pop(tuple(site)) for site in sites.tolist()]
    assert not theirs
    assert_matches([x], [load(case["output"])[rows]], torch.float32)


def triples(lowest, highest):
    return st.tuples(*[st.integers(lowest, highest)] * 3)


def draw_clouds_in(shape, seed):
    """Return the (cloud, x, y, z) of distinct voxels in three clouds, and their ptr."""
    generator = torch.Generator().manual_seed(seed)
    sites = (torch.rand(3, *shape, generator=generator) < 0.3).nonzero()
    sites = sites[torch.randperm(len(sites), generator=generator)]
    sites = sites[sites[:, 0].argsort(stable=True)]
    return sites, pa.ptr_from_batch(sites[:, 0], 3)


def to_dense(x, sites, shape):
    return x.new_zeros(3, *shape, x.shape[1]).index_put(tuple(sites.T), x).movedim(4, 1)


def to_rows(dense, sites):
    return dense.movedim(1, 4)[tuple(sites.T)]


def assert_equals_dense(kernel_map, transposed, dense, rows, size, device):
    generator = torch.Generator().manual_seed(0)
    floats = [torch.randn(s, generator=generator) for s in ((rows, 3), (2, *size, 3))]

    def ours(x, weight):
        return pa.sparse_conv(x, weight, kernel_map, transposed=transposed)

    actual = output_and_gradients(ours, place(floats, device, torch.float32))
    expected = output_and_gradients(dense, place(floats, "cpu", torch.float64))
    assert_matches(actual, expected, torch.float32)


@given(shape=triples(1, 9), half=triples(0, 2), dilation=triples(1, 3), seed=st.integers(0, 99))
def test_submanifold_equals_conv3d(shape, half, dilation, seed, device):
    sites, ptr = draw_clouds_in(shape, seed)
    size = [2 * h + 1 for h in half]
    kernel_map = check("submanifold_map", device, sites[:, 1:] - 4, size, ptr, dilation=dilation)

    def dense(x, weight):
        grid, weight = to_dense(x, sites, shape), weight.movedim(4, 1)
        return to_rows(functional.conv3d(grid, weight, None, 1, "same", dilation), sites)

    assert_equals_dense(kernel_map, False, dense, len(sites), size, device)


@given(
    shape=triples(7, 10),
    size=triples(1, 4),
    steps=st.tuples(triples(1, 4), triples(0, 2), triples(1, 2)),
    seed=st.integers(0, 99),
)
def test_strided_and_transposed_equal_conv3d(shape, size, steps, seed, device):
    (sites, ptr), (stride, padding, dilation) = draw_clouds_in(shape, seed), steps
    options = dict(padding=padding, dilation=dilation)
    check("strided_map", device, sites[:, 1:] - 4, size, stride, ptr, **options)
    kernel_map, voxels, ends = check(
        "strided_map", device, sites[:, 1:], size, stride, ptr, shape=shape, **options
    )
    occupied = to_dense(torch.ones(len(sites), 1), sites, shape)
    reached = functional.conv3d(occupied, torch.ones(1, 1, *size), None, *steps)[:, 0]
    outputs = reached.nonzero()
    assert identical((voxels, ends), (outputs[:, 1:], pa.ptr_from_batch(outputs[:, 0], 3)))

    def down(x, weight):
        grid = functional.conv3d(to_dense(x, sites, shape), weight.movedim(4, 1), None, *steps)
        return to_rows(grid, outputs)

    def up(x, weight):
        grid, weight = to_dense(x, outputs, reached.shape[1:]), weight.permute(4, 0, 1, 2, 3)
        whole = functional.conv_transpose3d(grid, weight, stride=stride, dilation=dilation)
        return to_rows(functional.pad(whole, [0, 4] * 3), sites + torch.tensor([0, *padding]))

    assert_equals_dense(kernel_map, False, down, len(sites), size, device)
    assert_equals_dense(kernel_map, True, up, len(outputs), size, device)


@given(
    shape=triples(3, 4),
    size=triples(1, 4),
    steps=st.tuples(triples(1, 3), triples(0, 1), triples(1, 2)),
    seed=st.integers(0, 99),
)
def test_generative_equals_conv_transpose3d(shape, size, steps, seed, device):
    (sites, ptr), (stride, padding, dilation) = draw_clouds_in(shape, seed), steps
    options = dict(padding=padding, dilation=dilation)

    def spread(x, weight):
        grid, weight = to_dense(x, sites, shape), weight.permute(4, 0, 1, 2, 3)
        return functional.conv_transpose3d(grid, weight, stride=stride, **options)

    reached = spread(torch.ones(len(sites), 1), torch.ones(1, *size, 1))[:, 0]
    outputs, args = reached.nonzero(), (size, stride, ptr)
    check("generative_map", device, sites[:, 1:] - 4, *args, **options)
    kernel_map, voxels, ends = check(
        "generative_map", device, sites[:, 1:], *args, out_shape=reached.shape[1:], **options
    )
    assert identical((voxels, ends), (outputs[:, 1:], pa.ptr_from_batch(outputs[:, 0], 3)))
    assert_equals_dense(
        kernel_map, False, lambda *x: to_rows(spread(*x), outputs), len(sites), size, device
    )


def test_generative_map_at_the_ends_of_its_range(device):
    limit, sizes = (2**30 - 2**20) // 3, dict(padding=(2**20, 0, 0), dilation=2**19)
    check("generative_map", device, torch.tensor([[-limit] * 3, [limit - 1] * 3]), 3, 3, **sizes)


@pytest.mark.parametrize("reduce", ["max", "mean"])
@pytest.mark.parametrize("stride", [None, 2])
def test_pooling_equals_dense_pooling(stride, reduce, device):
    shape = 5, 6, 7
    sites, ptr = draw_clouds_in(shape, 0)
    kernel_map, outputs = pa.submanifold_map(sites[:, 1:], 3, ptr), sites
    if stride:
        kernel_map, voxels, ends = pa.strided_map(sites[:, 1:], 3, 2, ptr, padding=1, shape=shape)
        outputs = torch.cat([pa.batch_from_ptr(ends, len(voxels))[:, None], voxels], 1)

    def dense(x):
        """The maximum is of numbers that are lifted above the zeros around them."""
        pooled = functional.max_pool3d if reduce == "max" else functional.avg_pool3d
        lifted, occupied = (
            to_rows(pooled(to_dense(y, sites, shape), 3, stride or 1, 1), outputs)
            for y in (x + 9, torch.ones_like(x))
        )
        return lifted / occupied - 9

    x, moved = torch.randn(len(sites), 5), kernel_map.to(device)
    expected = output_and_gradients(dense, place([x], "cpu", torch.float64))
    for pool in (pa.pool, pa.reference.pool):
        (leaf,) = place([x], device, torch.float32)
        assert_matches(output_and_gradients(pool, (leaf, moved, reduce)), expected, torch.float32)


def test_pooling_follows_the_rule_for_repeats_and_needs_the_maps_rows(device):
    kernel_map = pa.strided_map(along_x([1, 0, 1], device), (2, 1, 1), 2)[0]
    assert pa.pool(column([1, 2, 4], device), kernel_map, "sum").tolist() == [[3]]
    with raises("pool", "x must have 3 rows, one per input of the map, got 4"):
        pa.pool(column([1, 2, 4, 8], device), kernel_map, "max")
    empty = pa.strided_map(along_x([1], device)[:0], 2, 2)[0]
    assert pa.pool(column([], device), empty, "max").shape == (0, 1)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_any_integer_type(dtype, device):
    voxels = torch.randint(120, 128, (200, 3), generator=torch.Generator().manual_seed(0))
    check("submanifold_map", device, voxels.to(dtype), 3)
    check("strided_map", device, voxels.to(dtype), 3, 1, padding=3)


def test_float32_on_a_real_scan(scans, device):
    voxels, ptr = scan_voxels(scans, "rooms", 0.16, "cpu")
    kernel_map = check("submanifold_map", device, voxels, 3, ptr)
    floats = torch.rand(len(voxels), 96), torch.rand(80, 3, 3, 3, 96)
    actual, expected = (
        output_and_gradients(module.sparse_conv, (*place(floats, device, dtype), kernel_map))
        for module, dtype in ((pa, torch.float32), (pa.reference, torch.float64))
    )
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours - exact).abs().max() < 5e-6 * exact.abs().max()


def test_saved_map_opens(device):
    kernel_map, file = pa.strided_map(along_x([3, 0, 3], device), 3, 2)[0], io.BytesIO()
    torch.save(kernel_map.to("cpu"), file)
    opened = torch.load(io.BytesIO(file.getvalue()))
    assert identical(opened, kernel_map)
    assert opened.settings == kernel_map.settings


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (pa.nn.SubmanifoldConv(2, 2, 5), r"the layer's kernel_size \[5, 5, 5\], got \[3, 3, 3\]"),
        (pa.nn.SubmanifoldConv(2, 2, dilation=2), r"the layer's dilation \[2, 2, 2\], got \[1,"),
        (pa.nn.SparseConv(2, 2, 3), "SparseConv: kernel_map must come from strided_map"),
        (pa.nn.SubmanifoldConv(4, 2), r"SubmanifoldConv: feat must have shape \(N, 4\), got"),
        (pa.nn.SubmanifoldConv(2, 2), r"SubmanifoldConv: feat must have shape \(2, C\) to match"),
    ],
)
def test_layer_refuses_another_map(layer, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        layer(torch.ones(3, 2), pa.submanifold_map(along_x([0, 1], "cpu"), 3))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [300, 5000])
@pytest.mark.parametrize("channels", [(2, 3), (6, 33), (64, 64), (8, 130), (128, 128)], ids=str)
def test_bias_gets_the_sum_of_the_rows_beside_the_weights_gradient(channels, rows, dtype, device):
    torch.manual_seed(0)
    layer = pa.nn.SubmanifoldConv(*channels, (3, 1, 1)).to(device, dtype)
    kernel_map = layer.map(torch.randint(20, (rows, 3), device=device))
    x = torch.randn(rows, channels[0]).to(device, dtype)
    out = layer(x, kernel_map)
    grad = torch.randint_like(out, -2, 3)
    alone = _weight_grad(grad, x, *tensors_of(kernel_map), False, False)
    actual = torch.autograd.grad(out, [layer.weight, layer.bias], grad)
    assert identical(actual, (alone, grad.double().sum(0).to(dtype)))
