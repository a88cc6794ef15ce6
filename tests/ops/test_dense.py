"""What the table of samples leaves out of the dense operators: options, mixed types, bad values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_pointattn as pa
from tests.helpers.samples import DENSE, SAMPLES, assert_matches, samples
from torch_pointattn import reference
from torch_pointattn.testing.compare import differentiable, output_and_gradients, place

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
_WIDTHS = st.sampled_from([3, 8, 18, 32, 48, 64, 100])


def assert_options_match(name, tensors, settings, device, dtype):
    """Floating tensors are leaves, except among the settings."""

    def results(functions, tensors, device):
        moved = {key: x.to(device) if torch.is_tensor(x) else x for key, x in settings.items()}
        return output_and_gradients(lambda x: getattr(functions, name)(**x, **moved), [tensors])

    tensors = place(tensors, device, dtype)
    expected = results(reference, place(tensors, "cpu", torch.float64), "cpu")
    assert_matches(results(pa, tensors, device), expected, dtype)


def _start(data, width):
    """Return x, the settings of drop path, and the type. ReLU's kink would tip in a half type."""
    torch.manual_seed(data.draw(st.integers(0, 9)))
    rows = data.draw(st.sampled_from([17, 129, 700]))
    drop = dict(noise=torch.rand(rows), drop_rate=0.25) if data.draw(st.booleans()) else {}
    dtype = data.draw(st.sampled_from([torch.float16, torch.float32, torch.float64]))
    activations = ["none", "gelu", "relu"][: 2 + (dtype == torch.float64)]
    return torch.randn(rows, width) + 1, drop, dtype, data.draw(st.sampled_from(activations))


def _some(data, **shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items() if data.draw(st.booleans())}


@given(st.data(), _WIDTHS, st.none() | st.sampled_from([5, 72, 256, 260]), _WIDTHS)
def test_options_of_feed_forward(device, data, width, hidden, out):
    x, settings, dtype, activation = _start(data, width)
    tensors = dict(x=x, weight=torch.randn(out, hidden or width) / 8)
    tensors |= _some(data, bias=out, residual=(len(x), out))
    if hidden:
        tensors |= dict(hidden_weight=torch.randn(hidden, width) / 8)
        tensors |= _some(data, hidden_bias=hidden)
        settings |= dict(activation=activation)
    if data.draw(st.booleans()):
        tensors |= _some(data, norm_weight=width, norm_bias=width)
        settings |= dict(norm="layer", eps=0.01)
    assert_options_match("feed_forward", tensors, settings, device, dtype)


@given(
    st.data(), _WIDTHS, st.none() | _WIDTHS, st.sampled_from(["none", "layer", "batch", "given"])
)
def test_options_of_linear_norm(device, data, width, out, norm):
    x, settings, dtype, activation = _start(data, width)
    tensors = dict(x=x, weight=torch.randn(out, width) / 4) if out else dict(x=x)
    out = out or width
    tensors |= _some(data, norm_weight=out, norm_bias=out, residual=(len(x), out))
    tensors |= {} if norm == "batch" else _some(data, bias=out)
    if norm == "given":
        tensors |= dict(mean=torch.randn(out), variance=torch.rand(out) + 0.5)
        dtype = torch.promote_types(dtype, torch.float32)
    if data.draw(st.booleans()):
        settings |= dict(valid=torch.rand(len(x)) < 0.8)
    settings |= dict(norm=norm.replace("given", "batch"), eps=0.1, activation=activation)
    assert_options_match("linear_norm", tensors, settings, device, dtype)


@HALVES
@pytest.mark.parametrize(("width", "out"), [(32, 32), (18, 30), (54, 20), (6, 54), (64, 64)])
def test_narrow_linear_and_layer_norm_without_activation(width, out, device, dtype):
    """On a GPU they are one kernel."""
    torch.manual_seed(0)
    shapes = dict(x=(700, width), weight=(out, width), residual=(700, out))
    shapes |= dict(bias=out, norm_weight=out, norm_bias=out)
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    settings = dict(noise=torch.rand(700), drop_rate=0.25)
    assert_options_match("linear_norm", tensors, settings, device, dtype)


@pytest.mark.parametrize(("rows", "width"), [(70_001, 64), (20_001, 384), (9001, 700)])
def test_blocks_that_take_several_tiles(rows, width, cuda):
    """The weights of the wider layers pass through shared memory again for each."""
    torch.manual_seed(0)
    weights = [torch.randn(shape) / 32 for shape in [(width, 4 * width), (4 * width, width)]]
    args = place([torch.randn(rows, width), *weights], cuda, torch.float16)

    def results(functions, args):
        def block(x, weight, hidden_weight):
            x = functions.feed_forward(x, hidden_weight[:width], residual=x)
            return functions.feed_forward(x, weight, None, hidden_weight, activation="gelu")

        return output_and_gradients(block, args)

    expected = results(reference, place(args, cuda, torch.float64))
    assert_matches(results(pa, args), expected, torch.float16)


@HALVES
@samples("width_32", "width_54", "width_128", "projection_64", "batch_36", operators=DENSE)
def test_float32_parameters_and_residual_beside_half_features(sample, device, dtype):
    x, *rest = sample.arguments(device)
    args = x.detach().to(dtype).requires_grad_(), *rest
    actual = output_and_gradients(sample.function, args)
    assert [result.dtype for result in actual[:3]] == [torch.float32, dtype, torch.float32]
    assert_matches(actual, sample.expected(args), dtype)


@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_a_large_mean_costs_no_accuracy(norm, device):
    x = (torch.randn(5000, 40, generator=torch.Generator().manual_seed(0)) + 300).to(device)
    expected = reference.linear_norm(x.double(), norm=norm)
    assert_matches([pa.linear_norm(x, norm=norm)], [expected], torch.float32)


def test_padding_may_hold_anything(device):
    x, valid = torch.randn(50, 6, device=device), torch.arange(50, device=device) < 40
    spoiled = x.where(valid[:, None], torch.nan).requires_grad_()
    out = pa.linear_norm(spoiled, norm="batch", valid=valid)
    torch.testing.assert_close(out[:40], pa.linear_norm(x[:40], norm="batch"))
    (grad,) = torch.autograd.grad(out.sin().sum(), spoiled)
    assert grad.isfinite().all() and not grad[40:].any() and not out[40:].any()


@pytest.mark.parametrize("name", ["width_32", "width_128"])
def test_each_row_of_a_weight_gradient_is_exact_by_itself(name, device):
    sample = SAMPLES["feed_forward", name]
    args = sample.arguments(device)
    scales = torch.logspace(-12, 0, args[1].shape[0], device=device)

    def gradient(function, args):
        return torch.autograd.grad((function(*args) * scales.to(args[0])).sum(), args[1])[0]

    exact = gradient(sample.formula, place(args, device, torch.float64))
    error = (gradient(sample.function, args) - exact).abs().amax(1)
    assert (error <= 1e-4 * exact.abs().amax(1)).all()


@HALVES
@samples("width_32", "width_128", operators=DENSE)
def test_an_overflow_reaches_the_scaler(sample, device, dtype):
    args = sample.arguments(device)
    with torch.autocast(device, dtype):
        out = sample.function(*args)
    grad = torch.zeros_like(out)
    grad[700] = torch.inf
    assert not any(x.isfinite().all() for x in torch.autograd.grad(out, differentiable(args), grad))


def test_noise_is_refused_a_gradient(device):
    x, noise = torch.ones(3, 2, device=device), torch.rand(3, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="linear_norm: noise has no gradient"):
        pa.linear_norm(x, noise=noise, drop_rate=0.5).sum().backward()


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_the_products_take_the_named_type(name, device):
    x, ops = torch.eye(2, device=device), torch.ops.torch_pointattn
    for out in (ops.feed_forward(x, x, dtype=name), ops.linear_norm(x, norm="none", dtype=name)[0]):
        torch.testing.assert_close(out, x.to(getattr(torch, name)))
    with pytest.raises(RuntimeError, match=r"feed_forward: dtype must be 'float16', .* got 'half'"):
        ops.feed_forward(x, x, dtype="half")


def test_rotation_far_from_the_origin_keeps_offsets(device):
    x, frequencies = torch.randn(2, 1, 12, device=device), torch.tensor([1, 0.1], device=device)
    near = torch.rand(2, 3, dtype=torch.float64, device=device)
    logits = [pa.rotary(x, near + far, frequencies).prod(0).sum() for far in (0, 5.4e6)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
