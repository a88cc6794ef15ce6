"""The accuracy of attention where sums are long, and in the half types."""

import functools

import pytest
import torch

from benchmarks.scans import room_graph
from tests.helpers.assertions import (
    ATTENTION,
    assert_within_twice_the_formula,
    exact_results,
    results,
    seeded_randn,
)
from tests.helpers.samples import Sample, assert_matches, assert_rows_match
from torch_pointattn.testing.compare import place
from torch_pointattn.testing.inputs import TERMS, Sizes

each_half_type = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@functools.cache
def crowded_tables(device, axes, heads=8, **others):
    """On a GPU, enough edges that each block sums its tables in several epochs."""
    queries = 40_000 if device == "cuda" else 2000
    sizes = Sizes(queries, queries, 20 * queries, heads=heads, axes=axes, missing=True, **others)
    return Sample("neighbor_attention", sizes).arguments(device)


# Factors on the incoming gradient, from each row's position in [0, 1] and a normal number.
PROFILES = {
    "tiny": lambda position, noise: noise * 1e-25,
    "huge": lambda position, noise: noise * 1e25,
    "rising": lambda position, noise: 10 ** (12 * position),
    "falling": lambda position, noise: 10 ** (-12 * position),
    "heavy_tails": lambda position, noise: (3 * noise).exp(),
    "sparse": lambda position, noise: noise > 3,
    "late": lambda position, noise: position > 0.97,
    "one_outlier": lambda position, noise: 1 + 1e5 * (position == 0),
}


def uneven_gradient(like, profile):
    rows, device = len(like), like.device
    position, noise = torch.linspace(0, 1, rows, device=device), seeded_randn(rows, device=device)
    factor = PROFILES[profile](position, noise)
    return seeded_randn(*like.shape, device=device) * factor[:, None, None]


@pytest.mark.parametrize("axes", [3, 4])
@pytest.mark.parametrize("profile", PROFILES)
def test_uneven_gradients(profile, axes, device, either_mode):
    args = crowded_tables(device, axes)
    grad = uneven_gradient(args[0], profile)
    assert_matches(
        results(ATTENTION.function, args, grad), exact_results(args, grad), torch.float32
    )
    if device == "cuda":  # whose sums are in fixed point
        assert_rows_match(ATTENTION, args, grad)


@pytest.mark.parametrize("profile", ["tiny", "rising", "heavy_tails", "one_outlier"])
def test_uneven_gradients_of_a_wide_head(profile, cuda, either_mode):
    args = crowded_tables(cuda, 3, heads=2, channels=68, table_rows=64)
    grad = uneven_gradient(args[0], profile)
    assert_matches(
        results(ATTENTION.function, args, grad), exact_results(args, grad), torch.float32
    )
    assert_rows_match(ATTENTION, args, grad)


@pytest.mark.parametrize("apart", [5, 12, 20, 60])
def test_rarely_weighted_row_keeps_its_gradient(apart, device, either_mode):
    rows, pair = 20_000, torch.arange(2, device=device)
    q, kv = torch.zeros(rows, 1, 16, device=device), torch.zeros(2, 1, 16, device=device)
    index, table = pair.repeat(rows), q.new_zeros(1, 2, 1, 16).requires_grad_()
    ptr, bias = 2 * torch.arange(rows + 1, device=device), -apart * index[:, None].float()
    args = q, kv, kv, ptr, index, index[:, None], None, None, table, None, bias
    _, grad = results(ATTENTION.function, args, q + 1)
    expected = rows * (-apart * pair.double()).softmax(0).view(1, 2, 1, 1).expand(grad.shape)
    torch.testing.assert_close(grad.double(), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_non_finite_number_reaches_the_one_table_that_learns(poison, device):
    args = Sample("neighbor_attention", Sizes(channels=128, table_rows=64)).arguments(device)
    for table in args[6:8]:
        table.requires_grad_(False)
    grad = torch.ones_like(args[0])
    grad[:, 1, 70] = poison
    (result,) = torch.autograd.grad(ATTENTION.function(*args), args[8], grad)
    assert not result.isfinite().all()


@pytest.mark.parametrize("falloff", [0.3, 1])
def test_head_that_prefers_near_keys_in_a_room(falloff, device, scans):
    graph = room_graph(scans, device, stage=1 if device == "cuda" else 3)
    q, k, v, grad = seeded_randn(4, len(graph.ptr) - 1, 3, 16, device=device)
    tables = 0.02 * seeded_randn(3, 3, 64, 3, 16, device=device)
    bias = -falloff * (graph.rel - 31.5).norm(dim=1, keepdim=True).expand(-1, 3)
    args = q, k, v, graph.ptr, graph.index, graph.rel, *tables, None, bias
    assert_rows_match(ATTENTION, place(args, device, torch.float32), grad)


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@pytest.mark.parametrize("row", [0, 1234, -1])
def test_one_non_finite_number_reaches_every_gradient(row, poison, device):
    args = crowded_tables(device, 3)
    grad = torch.ones_like(args[0])
    grad[row, 1, 5] = poison
    for result in results(ATTENTION.function, args, grad)[1:]:
        assert not result.isfinite().all()


def test_equal_terms_into_one_table_row(device, either_mode):
    rows, keys = 100_000, 30
    x = torch.zeros(rows, 2, 16, device=device)
    ptr = torch.arange(rows + 1, device=device) * keys
    index = torch.arange(rows * keys, device=device) % rows
    table = x.new_zeros(3, 64, 2, 16).requires_grad_()
    args = x, x, x, ptr, index, index.new_zeros(len(index), 3), None, None, table
    _, grad = results(ATTENTION.function, args, x + 0.1)
    torch.testing.assert_close(
        grad[:, 0], torch.full_like(grad[:, 0], 0.1 * rows), rtol=1e-4, atol=0
    )
    assert (grad[:, 1:] == 0).all()


@each_half_type
@pytest.mark.parametrize("edges", [400, 1000, 20_000])
@pytest.mark.parametrize(("spread", "offset"), [(1, 0), (0.05, 0), (0.05, 3)])
def test_half_type_beside_the_formula(spread, offset, edges, dtype, device):
    drawn = Sample("neighbor_attention", Sizes(500, 500, edges)).arguments(device)
    q, k, v, ptr, index, rel, *terms, _ = drawn
    floats = spread * q, spread * k, v + offset, ptr, index, rel, *(spread * t for t in terms)
    grad = seeded_randn(*q.shape, device=device).to(dtype)
    assert_within_twice_the_formula(place(floats, device, dtype), grad)


@each_half_type
@pytest.mark.parametrize("factor", [1, 1e-6, 65536])
@pytest.mark.parametrize("spread", [1, 0.02])
def test_half_type_on_a_room(spread, factor, dtype, device, scans):
    graph = room_graph(scans, device, stage=1 if device == "cuda" else 3)
    ptr, index, rel = graph.ptr, graph.index, graph.rel
    q, k, v, grad = seeded_randn(4, len(ptr) - 1, 3, 16, device=device)
    tables = spread * seeded_randn(3, 3, 64, 3, 16, device=device)
    args = place((q, k, v, ptr, index, rel, *tables), device, dtype)
    assert_within_twice_the_formula(args, (grad / 8 * factor).to(dtype))


@each_half_type
@pytest.mark.parametrize("terms", [(), TERMS[3:4], TERMS[:3], TERMS], ids=len)
@pytest.mark.parametrize("windows", [(1, 2, 3) * 80, (5, 40, 11, 1) * 9, (300, 150)], ids=max)
@pytest.mark.parametrize(
    ("spread", "offset", "factor"),
    [(1, 0, 1), (0.05, 0, 1), (0.05, 3, 1), (3, 0, 1), (1, 0, 1e-6), (1, 0, 8192)],
)
def test_half_type_in_windows(spread, offset, factor, windows, terms, dtype, device):
    sample = Sample("window_attention", Sizes(windows=windows, terms=terms, table_rows=47))
    q, k, v, ptr, order, coords, *tables, _ = sample.arguments(device)
    tables = [None if table is None else spread * table for table in tables]
    args = place((spread * q, spread * k, v + offset, ptr, order, coords, *tables), device, dtype)
    grad = (seeded_randn(*q.shape, device=device) * factor).to(dtype)
    assert_within_twice_the_formula(args, grad, sample)
