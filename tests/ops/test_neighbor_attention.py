"""neighbor_attention: every choice of terms, and inputs with a known answer."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import torch_pointattn as pa
from tests.helpers.assertions import assert_filled
from tests.helpers.samples import DTYPES, TINY, Sample, assert_matches
from tests.helpers.subjects import ATOMICS, tiny
from torch_pointattn.testing.compare import differentiable, output_and_gradients, place
from torch_pointattn.testing.inputs import TERMS, Sizes

SUBSETS = [terms for n in range(6) for terms in itertools.combinations(TERMS, n)]
each_subset = pytest.mark.parametrize("terms", SUBSETS, ids=lambda terms: "+".join(terms) or "none")


def sample_of(**changes):
    return Sample("neighbor_attention", Sizes(**changes))


@each_subset
@pytest.mark.parametrize("axes", [3, 5])
def test_subset_of_terms(terms, axes, device, either_mode):
    sample = sample_of(terms=terms, axes=axes, missing=True)
    args = sample.arguments(device)
    actual = output_and_gradients(sample.function, args)
    assert_matches(actual, sample.expected(args), torch.float32)


@pytest.mark.parametrize("terms", [TERMS, TERMS[:3], TERMS[1:], *zip(TERMS)], ids="+".join)
@pytest.mark.parametrize(("channels", "dtype"), [(68, torch.float32), (128, torch.float16)])
def test_some_gradients_of_a_wide_head(terms, channels, dtype, cuda, either_mode):
    """The sums of these tables do not fit in shared memory, and take a sweep of their own."""
    sample = sample_of(channels=channels, table_rows=64, edges=2003, missing=True)
    args = sample.arguments(cuda, dtype)
    expected = sample.expected(args)
    for name, term in zip(TERMS, args[6:11], strict=True):
        term.requires_grad_(name in terms)
    wanted = [x for name, x in zip(TERMS, expected[4:], strict=True) if name in terms]
    assert_matches(output_and_gradients(sample.function, args), expected[:4] + wanted, dtype)


@each_subset
def test_derivatives_of_subset(terms, device):
    function, _, inputs = tiny("neighbor_attention", device, replace(TINY, terms=terms, scale=0.7))
    options = dict(fast_mode=True, nondet_tol=ATOMICS)
    assert gradcheck(function, inputs, check_forward_ad=True, **options)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("position", range(8))
def test_second_derivative_in_one_argument(position, device):
    function, _, inputs = tiny("neighbor_attention", device)
    inputs = [x.detach().requires_grad_(i == position) for i, x in enumerate(inputs)]
    assert gradgradcheck(function, inputs, fast_mode=True, nondet_tol=ATOMICS)


@pytest.mark.parametrize("dtype", DTYPES)
def test_second_derivative_in_each_type(dtype, device):
    def second(function, args):
        leaves = differentiable(args)
        grads = torch.autograd.grad(function(*args).sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.double().sum() for grad in grads), leaves)

    sample = sample_of(missing=True)
    args = sample.arguments(device, dtype)
    actual = second(sample.function, args)
    assert {result.dtype for result in actual} == {dtype}
    assert_matches(actual, second(sample.formula, place(args, "cpu", torch.float64)), dtype)


@pytest.mark.parametrize("wide", [TERMS, ("table_k", "bias")], ids=["all", "some"])
@pytest.mark.parametrize("channels", [16, 6, 64])
def test_float32_terms_keep_their_precision_beside_half_features(wide, channels, device):
    sample = sample_of(channels=channels, queries=200, edges=5003, table_rows=64)
    args = list(sample.arguments(device, torch.bfloat16))
    for position in (6 + TERMS.index(name) for name in wide):
        args[position] = (args[position].detach().float() * 1.001).requires_grad_()
    results = zip(output_and_gradients(sample.function, args), sample.expected(args), strict=True)
    for (actual, expected), like in zip(results, [args[0], *differentiable(args)], strict=True):
        assert actual.dtype == like.dtype
        assert_matches([actual], [expected], like.dtype)


def test_keeps_nothing_per_edge_but_its_inputs(device):
    sample, saved = sample_of(edges=20_003), []
    args = sample.arguments(device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = sample.function(*args)
    new = [x for x in saved if not any(x is arg for arg in args)]
    assert 0 < sum(x.numel() for x in new) < 2 * out.numel()


def attend(values, neighbors, device, dtype=torch.float32, shape=(1, 16), bias=None):
    """Queries and keys are zero, and a value fills its point. Returns out and the gradients."""
    v = torch.as_tensor(values).to(device, dtype).view(-1, 1, 1).repeat(1, *shape).requires_grad_()
    graph = pa.Graph.from_neighbors(torch.as_tensor(neighbors, device=device))
    q = v.new_zeros(len(graph.ptr) - 1, *shape).requires_grad_()
    leaves = [v, q, torch.zeros_like(v).requires_grad_()]
    if bias is not None:
        bias = torch.tensor(bias, dtype=dtype, device=device).view(-1, 1).requires_grad_()
        leaves.append(bias)
    out = pa.neighbor_attention(q, leaves[2], v, graph, bias=bias)
    return out, *torch.autograd.grad(out.sum(), leaves)


@pytest.mark.parametrize("keys", [256, 257, 1025, 1_000_003])
def test_one_query_with_many_keys(keys, device, either_mode):
    out, grad_v, *_ = attend(torch.arange(keys), torch.arange(keys)[None], device)
    assert_filled(out, (keys - 1) / 2)
    assert_filled(grad_v, 1 / keys)


def test_one_key_for_all_queries(device, either_mode):
    queries = 300_000
    neighbors = torch.arange(queries)[:, None].repeat(1, 3)
    neighbors[:, 1] = 0
    _, grad_v, *_ = attend(torch.zeros(queries), neighbors, device)
    assert_filled(grad_v[0], (queries + 2) / 3, rtol=1e-4)
    assert_filled(grad_v[1:], 2 / 3)


@pytest.mark.parametrize("channels", [1, 8, 24, 64, 128, 1000])
def test_any_number_of_channels(channels, device):
    out, grad_v, *_ = attend([1, 3], [[0, 1]], device, shape=(4, channels))
    assert_filled(out, 2)
    assert_filled(grad_v, 0.5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("keys", [2, 600])
@pytest.mark.parametrize("logit", [100, -200, "min", "max", -torch.inf])
def test_extreme_logits(logit, keys, device, dtype, either_mode):
    logit = getattr(torch.finfo(dtype), logit) if isinstance(logit, str) else logit
    neighbors = [[0, 1] * (keys // 2)]
    out, grad_v, *others = attend([1, 3], neighbors, device, dtype, bias=[logit] * keys)
    visible = logit > -torch.inf
    assert_filled(out, 2 * visible)
    assert_filled(grad_v, 0.5 * visible)
    assert all(grad.isfinite().all() for grad in others)


def test_missing_neighbor_takes_no_weight(device, either_mode):
    bias = [0, torch.nan, torch.inf, torch.nan]
    out, grad_v, *others = attend([torch.nan, 10, 20], [[1, -1], [-1, -1]], device, bias=bias)
    assert out[:, 0, 0].tolist() == [10, 0]
    assert grad_v[:, 0, 0].tolist() == [0, 1, 0]
    assert all((grad == 0).all() for grad in others)


def test_missing_neighbor_hides_its_table_rows(device, either_mode):
    x = torch.ones(1, 1, 16, device=device, requires_grad=True)
    table = torch.zeros(1, 2, 1, 16, device=device)
    table[0, 0] = torch.nan
    terms = dict.fromkeys(TERMS[:3], table.requires_grad_()) | {"table_bias": table[..., 0]}
    index = torch.tensor([[0, -1]], device=device)
    graph = pa.Graph.from_neighbors(index, rel=index[..., None] + 1)
    out = pa.neighbor_attention(x, x, x, graph, **terms)
    grad_x, grad_table = torch.autograd.grad(out.sum(), [x, table])
    assert_filled(torch.cat([out, grad_x]), 1)
    assert grad_table[0, :, 0, 0].round(decimals=4).tolist() == [0, 1]


def test_no_keys_at_all(device, either_mode):
    out, grad_v, grad_q, _ = attend([], [[-1, -1]], device)
    assert grad_v.shape == (0, 1, 16)
    assert_filled(torch.cat([out, grad_q]), 0)


@pytest.mark.parametrize("keys", [2, 600])
def test_nan_logit_stays_in_its_row(keys, device):
    out, *_ = attend([1], [[0] * keys] * 2, device, bias=[torch.nan] + [0] * (2 * keys - 1))
    assert out[0].isnan().all()
    assert_filled(out[1], 1)


def test_query_without_keys_under_autocast(device):
    x = torch.full((2, 1, 16), 7.0, device=device, requires_grad=True)
    graph = pa.Graph(torch.tensor([0, 0, 1]), torch.tensor([0])).to(device)
    with torch.autocast(device, torch.float16):
        out = pa.neighbor_attention(x, x, x, graph)
    assert out[:, 0, 0].tolist() == [0, 7]
    assert torch.autograd.grad(out.sum(), x)[0][:, 0, 0].tolist() == [1, 0]


@pytest.mark.parametrize("order", ["one_row", "one_key"])
def test_repeats_bit_for_bit(order, device, deterministic):
    sample = sample_of(order=order, queries=5000, keys=700, edges=100_000)
    args = sample.arguments(device)
    first, *others = (output_and_gradients(sample.function, args) for _ in range(20))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("channels", "degree", "terms"),
    [
        (16, 16, ()),
        (8, 3, ()),
        (24, 40, ("bias",)),
        (32, 16, ("table_bias",)),
        (32, 9, ("table_q", "table_v")),
        (64, 16, ()),
        (96, 24, TERMS),
        (128, 300, ()),
    ],
)
def test_large_graph_whose_rows_share_keys(channels, degree, terms, dtype, cuda, either_mode):
    """Large enough that the rows are clustered, with repeated keys, gaps, a hub and a long row."""
    edges = 2**26 // (4 * max(channels, 16)) + 1000
    points = edges // degree
    sizes = dict(queries=points, keys=points, edges=edges, heads=4, channels=channels, terms=terms)
    sample = sample_of(missing=True, table_rows=64, **sizes)
    q, k, v, ptr, index, *rest = sample.arguments(cuda, dtype)
    ptr[5:100] = ptr[100]
    near = (pa.batch_from_ptr(ptr, edges) * 37 + index % (2 * degree)) % points
    index = near.where(index >= 0, -1)
    index[::50] = points - 1
    args = q, k, v, ptr, index, *rest
    actual = output_and_gradients(sample.function, args)
    expected = output_and_gradients(sample.formula, place(args, cuda, torch.float64))
    assert_matches(actual, expected, dtype)
    if torch.are_deterministic_algorithms_enabled():
        assert all(map(torch.equal, actual, output_and_gradients(sample.function, args)))


@pytest.mark.parametrize(
    ("axes", "rel_axes", "message"),
    [
        (9, 6, r"rel must have shape \(1, 9\) to match index and table_bias, got \(1, 6\)"),
        (10, 10, "table_bias must have 1 to 9 axes, got 10"),
        (0, 0, "table_bias must have 1 to 9 axes, got 0"),
    ],
)
def test_wrong_number_of_axes(axes, rel_axes, message, device):
    x, index = torch.zeros(1, 1, 4, device=device), torch.tensor([[0]], device=device)
    graph = pa.Graph.from_neighbors(index, rel=index[..., None].repeat(1, 1, rel_axes))
    with pytest.raises(RuntimeError, match=f"^neighbor_attention: {message}"):
        pa.neighbor_attention(x, x, x, graph, table_bias=x.new_zeros(axes, 2, 1))


def test_neighbors_in_place_of_a_graph():
    x = torch.zeros(1, 1, 4)
    with pytest.raises(TypeError, match="graph must be a Graph, got Tensor"):
        pa.neighbor_attention(x, x, x, torch.tensor([[0]]))
