"""window_attention: every choice of tables, and inputs with a known answer."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import torch_pointattn as pa
from benchmarks.window_workloads import workloads
from tests.helpers.assertions import (
    assert_filled,
    assert_within_twice_the_formula,
    seeded_randn,
)
from tests.helpers.kernels import watch
from tests.helpers.samples import DTYPES, TINY, Sample, assert_matches, raises
from tests.helpers.subjects import ATOMICS, tiny
from torch_pointattn.testing.compare import differentiable, output_and_gradients, place
from torch_pointattn.testing.inputs import TERMS, Sizes

TABLES = TERMS[:4]
SUBSETS = [terms for n in range(5) for terms in itertools.combinations(TABLES, n)]
each_subset = pytest.mark.parametrize("terms", SUBSETS, ids=lambda terms: "+".join(terms) or "none")
each_kind = pytest.mark.parametrize("terms", [(), TABLES[3:], TABLES], ids=["none", "bias", "all"])
each_path = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
MIXED = (3, 1, 90, 0, 17, 2, 40)


def sample_of(windows=MIXED, **changes):
    return Sample("window_attention", Sizes(windows=windows, **changes))


def check(sample, args):
    actual = output_and_gradients(sample.function, args)
    assert_matches(actual, sample.expected(args), args[0].dtype)
    return actual


@each_subset
@each_path
@pytest.mark.parametrize(("axes", "span"), [(3, None), (2, None), (3, 30)])
def test_subset_of_tables(terms, axes, span, dtype, device, deterministic):
    sample = sample_of(terms=terms, axes=axes, span=span, table_rows=20)
    check(sample, sample.arguments(device, dtype))


@each_subset
def test_derivatives_of_subset(terms, device):
    sizes = replace(TINY, terms=terms, scale=0.7, span=4, windows=(3, 0, 2))
    function, _, inputs = tiny("window_attention", device, sizes)
    options = dict(fast_mode=True, nondet_tol=ATOMICS)
    assert gradcheck(function, inputs, check_forward_ad=True, **options)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@each_path
@pytest.mark.parametrize("position", [0, 1, 2, 6, 7, 8, 9])
def test_gradient_of_one_argument(position, dtype, device):
    sample = sample_of()
    args = sample.arguments(device, dtype)
    expected = sample.expected(args)[1 + (position if position < 3 else position - 3)]
    for other in differentiable(args):
        other.requires_grad_(other is args[position])
    assert_matches(output_and_gradients(sample.function, args)[1:], [expected], dtype)


@each_kind
@each_path
def test_only_differences_of_coordinates_count(terms, dtype, device, deterministic):
    sample = sample_of(terms=terms, rel_dtype=torch.int64)
    args = list(sample.arguments(device, dtype))
    expected = check(sample, args)
    window = pa.batch_from_ptr(args[3], len(args[4]))[args[4].argsort()].long()
    args[5] = args[5] + (window[:, None] - 3) * 2**61
    assert all(map(torch.equal, output_and_gradients(sample.function, args), expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("term", ["table_v", "table_bias"])
@pytest.mark.parametrize("kind", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_coordinates_at_the_ends_of_their_type(kind, term, dtype, device):
    sample = sample_of((3,), terms=(term,), axes=1)
    args = list(sample.arguments(device, dtype))
    args[5] = torch.tensor([[0], [100], [99]])
    expected = sample.expected(args)
    limits = torch.iinfo(kind)
    args[5] = torch.tensor([[limits.min], [limits.max], [limits.max - 1]], dtype=kind).to(device)
    assert_matches(output_and_gradients(sample.function, args), expected, dtype)
    if dtype == torch.float64:
        q = args[0]
        assert gradgradcheck(
            lambda q: sample.function(q, *args[1:]), [q], fast_mode=True, nondet_tol=ATOMICS
        )


@each_kind
def test_float32_tables_beside_half_features(terms, device):
    sample = sample_of(terms=terms)
    args = sample.arguments(device)
    with torch.autocast(device, torch.float16):
        actual = output_and_gradients(sample.function, args)
    assert [x.dtype for x in actual] == [torch.float16] + [torch.float32] * (3 + len(terms))
    rounded = *place(args[:3], "cpu", torch.float16), *args[3:]
    assert_matches(actual, sample.expected(rounded), torch.float16)


@each_kind
@each_path
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("sizes", [MIXED, (3, 600, 200)], ids=len)
def test_non_finite_feature_stays_in_its_window(sizes, position, poison, terms, dtype, device):
    sample = sample_of(sizes, terms=terms, heads=1, channels=16 if terms else 18)
    args = sample.arguments(device, dtype)
    expected, order = sample.expected(args), args[4]
    args[position].detach()[order[0], :, 0] = poison
    actual = output_and_gradients(sample.function, args)
    assert not actual[1][order[:3]].isfinite().all()
    assert_matches(
        [x[order[3:]] for x in actual[:4]], [x[order[3:].cpu()] for x in expected[:4]], dtype
    )


@each_path
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_non_finite_gradient_reaches_every_input(poison, dtype, device):
    sample = sample_of()
    args = sample.arguments(device, dtype)
    grad = torch.ones_like(args[0])
    grad[args[4][50], 1, 5] = poison
    grads = torch.autograd.grad(sample.function(*args), differentiable(args), grad)
    assert not any(x.isfinite().all() for x in grads)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("with_table_q", [False, True])
@pytest.mark.parametrize("logit", [100, -200, 4000, -6000, -20_000, "min", "max", -torch.inf])
def test_extreme_logits(logit, with_table_q, dtype, device):
    logit = getattr(torch.finfo(dtype), logit) if isinstance(logit, str) else logit
    v = torch.tensor([1, 3] * 40).to(device, dtype).view(-1, 1, 1).repeat(1, 1, 16)
    x, bias = torch.zeros_like(v), v.new_full((1, 63, 1), logit)
    table_q = v.new_zeros(1, 63, 1, 16) if with_table_q else None
    leaves = [leaf.requires_grad_() for leaf in (v, x, bias)]
    windows = pa.Windows.grid(4, [20], device=device)
    out = pa.window_attention(x, x, v, windows, table_q=table_q, table_bias=bias)
    grad_v, *others = torch.autograd.grad(out.sum(), leaves)
    assert_filled(out, 2 * (logit > -torch.inf))
    assert_filled(grad_v, logit > -torch.inf, rtol=1e-2)
    assert all(grad.isfinite().all() for grad in others)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [20, 300])
@pytest.mark.parametrize("logit", [100, -200, 4000, -6000, 60_000])
def test_extreme_logits_without_tables(logit, size, dtype, device):
    v = torch.tensor([1, 3] * size).to(device, dtype).view(-1, 1, 1).repeat(1, 1, 16)
    q, k = torch.ones_like(v), torch.full_like(v, logit / 16)
    leaves = [leaf.requires_grad_() for leaf in (v, q, k)]
    out = pa.window_attention(q, k, v, pa.Windows.grid(2, [size], device=device), scale=1)
    grad_v, *others = torch.autograd.grad(out.sum(), leaves)
    assert_filled(out, 2)
    assert_filled(grad_v, 1, rtol=1e-2 if dtype.itemsize == 2 else 1e-4)
    assert all(grad.isfinite().all() for grad in others)


@each_path
def test_more_than_two_to_the_31_pairs(dtype, cuda):
    v = torch.ones(46_341, 1, 16, dtype=dtype, device=cuda, requires_grad=True)
    out = pa.window_attention(0 * v, v, v, pa.Windows.grid(1, [len(v)], device=cuda))
    assert_filled(out, 1)
    assert_filled(
        torch.autograd.grad(out.sum(), v)[0], 1, rtol=1e-2 if dtype.itemsize == 2 else 1e-4
    )


def test_keeps_nothing_per_pair(device):
    sample, saved = sample_of((400,)), []
    args = sample.arguments(device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = sample.function(*args)
    new = [x for x in saved if not any(x is arg for arg in args)]
    assert 0 < sum(x.numel() for x in new) < 2 * out.numel()


@pytest.mark.parametrize("terms", [(), TABLES[3:], TABLES[:3], TABLES], ids=len)
@each_path
def test_many_tiles_for_each_block(terms, dtype, cuda, either_mode):
    sample = sample_of((1, 7, 2, 30, 3, 3, 75, 1, 5) * 900, terms=terms, table_rows=47)
    args = sample.arguments(cuda, dtype)
    first, *others = (output_and_gradients(sample.function, args) for _ in range(5))
    repeated = None if torch.are_deterministic_algorithms_enabled() else 4
    assert all(all(map(torch.equal, first[:repeated], other)) for other in others)
    # The formula would take tens of gigabytes, so the general kernel stands in for it.
    expected = output_and_gradients(sample.function, place(args, cuda, torch.float64))
    assert_matches(first, expected, dtype)


def _window_by_window(q, k, v, ptr, order, *rest):
    """The formula without tables, for pairs that are too many to list."""
    starts, outs = (rest[-1] if len(rest) > 6 else ptr).tolist(), []
    for start, (begin, end) in zip(starts, itertools.pairwise(ptr.tolist()), strict=False):
        own, others = order[begin:end], order[start:end]
        logits = torch.einsum("ihd,jhd->hij", q[own], k[others]) / q.shape[2] ** 0.5
        outs.append(torch.einsum("hij,jhd->ihd", logits.softmax(2), v[others]))
    return torch.cat(outs)[order.argsort()]


@pytest.mark.parametrize("channels", [16, 18, 32, 64, 128, 256])
@pytest.mark.parametrize(("large", "borrowed"), [(700, 90), (2700, 0), (2700, 90)])
def test_many_large_tiles_for_each_block(large, borrowed, channels, cuda, either_mode):
    windows = (1024, 3, large, 0, 300, 40, large - 200, 129) * 2
    sample = sample_of(windows, terms=(), heads=8, channels=channels, borrowed=borrowed)
    args = sample.arguments(cuda, torch.float16)
    with watch() as seen:
        actual = output_and_gradients(sample.function, args)
    assert all(name.startswith("window.plain") for name in seen)
    expected = output_and_gradients(_window_by_window, place(args, cuda, torch.float64))
    assert_matches(actual, expected, torch.float16)


@pytest.mark.parametrize("channels", [16, 64])
def test_lone_key_of_many_queries_has_no_gradient(channels, device):
    sample = sample_of((128, 512), key_windows=(512, 1), terms=(), heads=1, channels=channels)
    grad_k = check(sample, sample.arguments(device, torch.float16))[2]
    assert (grad_k == 0).all(-1).sum() == 1


def test_few_pairs_are_not_worth_the_tensor_cores(cuda, deterministic):
    """The large window spans too many values for them, though the lone points would not."""
    sample = sample_of((1, 1, 1, 200), terms=TABLES[:3], table_rows=159, span=80)
    args = sample.arguments(cuda, torch.bfloat16)
    with watch("window.general"):
        expected = output_and_gradients(sample.function, args)
    assert all(map(torch.equal, check(sample, args)[:4], expected))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@each_kind
def test_logits_that_rise_along_a_window(terms, dtype, device):
    """The tensor cores rescale their sums only now and then."""
    sample = sample_of((3, 400, 9), terms=terms, heads=1)
    q, k, v, ptr, order, *rest = sample.arguments(device)
    q, k = q.detach(), k.detach()
    q[:, :, 0], k[order, 0, 0] = 4, torch.linspace(-12, 12, len(k), device=device)
    args = place((q, k, v, ptr, order, *rest), device, dtype)
    assert_within_twice_the_formula(args, seeded_randn(*q.shape, device=device).to(dtype), sample)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("channels", [16, 18, 64, 128])
@pytest.mark.parametrize("jump", [5, 10, 100])
def test_late_key_that_outweighs_the_earlier_ones(jump, channels, dtype, cuda):
    """A step without a mask takes its weights on trust, and is repeated if they are too large."""
    q, k, v = (x.clone() for x in seeded_randn(3, 700, 1, channels, device=cuda).to(dtype))
    q[:, 0, 0], k[:, 0, 0] = channels**0.5, 0
    k[[333, 500], 0, 0] = jump
    windows = pa.Windows(torch.tensor([0, 700], device=cuda), torch.arange(700, device=cuda))
    with watch() as seen:
        actual = output_and_gradients(
            lambda v: pa.window_attention(q, k, v, windows), [v.requires_grad_()]
        )
    weights = (q[:, 0].double() @ k[:, 0].double().T / channels**0.5).softmax(1)
    exact = v.detach().double().requires_grad_()
    assert_matches(
        actual, output_and_gradients(lambda v: (weights @ v[:, 0])[:, None], [exact]), dtype
    )
    assert len({name.split(".")[1] for name in seen}) == 1  # No row is left to another kernel.


def test_workloads_agree_with_float64(scans, cuda):
    """Their pairs are too many to list, so the general kernel stands in for the formula."""
    function = sample_of().function
    for workload in workloads(scans, cuda):
        args = workload.arguments()
        expected = output_and_gradients(function, place(args, cuda, torch.float64))
        assert_matches(output_and_gradients(function, args), expected, workload.dtype)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_number_of_threads(threads):
    before, sample = torch.get_num_threads(), sample_of((0, 5, 300, 0, 1, 60, 0), heads=2)
    torch.set_num_threads(threads)
    try:
        check(sample, sample.arguments("cpu"))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("shape", [(5,), (3, 4), (2, 1, 3), (0, 2)])
@pytest.mark.parametrize("batch", [0, 2])
def test_grid(batch, shape, device):
    windows = pa.Windows.grid(batch, shape, device=device)
    cells = [list(cell) for cell in itertools.product(*map(range, shape))]
    assert windows.ptr.tolist() == [len(cells) * i for i in range(batch + 1)]
    assert windows.order.tolist() == list(range(batch * len(cells)))
    assert windows.coords.tolist() == cells * batch
    assert (windows.coords.shape[1], windows.coords.device.type) == (len(shape), device)


@pytest.mark.parametrize(
    ("batch", "shape", "message"),
    [
        (1, (), "shape must list one size or more, got ()"),
        (1, 4, "shape must list one size or more, got 4"),
        (-1, (4,), "sizes must be integers from 0 up, got -1"),
        (1, (2.5,), "sizes must be integers from 0 up, got 2.5"),
        (2, (2**15, 2**15), "there must be fewer than 2^31 cells, got 2147483648"),
    ],
)
def test_bad_grid(batch, shape, message):
    with raises("Windows.grid", message):
        pa.Windows.grid(batch, shape)


def test_graph_in_place_of_windows():
    x = torch.zeros(1, 1, 4)
    with pytest.raises(TypeError, match="windows must be Windows, got Graph"):
        pa.window_attention(x, x, x, pa.Graph.from_neighbors(torch.tensor([[0]])))
