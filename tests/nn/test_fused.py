"""Fused layers give what calling them would, however they were edited."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_pointattn as pa
from tests.helpers.samples import assert_matches
from torch_pointattn.models.ptv3 import Block, Stage
from torch_pointattn.nn import BatchNorm, DropPath, Fused, LayerScale, VoxelPyramid, fuse

STACKS = {
    "perceptron": lambda: [nn.LayerNorm(8), nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)],
    "scaled": lambda: [
        nn.Linear(8, 9),
        nn.ReLU(),
        nn.Linear(9, 8),
        LayerScale(8, 2),
        DropPath(0.3),
    ],
    "joint": lambda: [nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.GELU()],
    "two norms": lambda: [BatchNorm(8), nn.ReLU(), nn.Linear(8, 8), nn.LayerNorm(8), DropPath(0.5)],
    "nested": lambda: [nn.Sequential(nn.Linear(8, 8), nn.Identity()), nn.GELU(), nn.Dropout(0.2)],
    "unknown": lambda: [
        nn.Linear(8, 8),
        nn.GELU("tanh"),
        nn.RMSNorm(8),
        nn.Linear(8, 8),
        nn.SiLU(),
    ],
    "bare norm": lambda: [nn.LayerNorm(8, elementwise_affine=False), nn.Linear(8, 8)],
}


class Dispatched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op._opname)
        return op(*args, **kwargs or {})


def assert_as_called(layers, device, residual=False, order=1):
    def results(layers, call):
        torch.manual_seed(0)
        x = torch.randn(70, 8, dtype=torch.float64, device=device, requires_grad=True)
        leaves, out = [x, *layers.parameters()], call(layers, x)
        grads = torch.autograd.grad(out.sin().sum(), leaves, create_graph=order > 1)
        if order > 1:
            grads = torch.autograd.grad(sum(grad.sin().sum() for grad in grads), leaves)
        return [out, *grads, *layers.buffers()]

    start = copy.deepcopy(layers.to(device, torch.float64).state_dict())
    actual = results(layers, lambda f, x: fuse(x, f, residual=x if residual else None))
    actual = [x.detach().clone() for x in actual]
    layers.load_state_dict(start)
    torch.testing.assert_close(actual, results(layers, lambda f, x: f(x) + residual * x))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", STACKS)
def test_layers(name, training, residual, order, device):
    assert_as_called(nn.Sequential(*STACKS[name]()).train(training), device, residual, order)


@pytest.mark.parametrize("name", STACKS)
def test_types_under_autocast(name, device):
    torch.manual_seed(0)
    layers = nn.Sequential(*STACKS[name]()).to(device).eval()
    x = torch.randn(70, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = fuse(x, layers), layers(x)
    assert actual.dtype == expected.dtype
    assert_matches([actual], [layers(x)], torch.bfloat16)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


EDITS = {
    "hook": lambda f: f[1].register_forward_hook(lambda _, __, out: out + 1),
    "hook before": lambda f: f[2].register_forward_pre_hook(lambda _, args: 3 * args[0]),
    "backward hook": lambda f: f[3].register_full_backward_hook(lambda _, x, __: (2 * x[0],)),
    "hook on the container": lambda f: f.register_forward_hook(lambda _, __, out: -out),
    "activation": lambda f: f.__setitem__(2, nn.Tanh()),
    "setting": lambda f: setattr(f[2], "approximate", "tanh"),
    "eps": lambda f: setattr(f[0], "eps", 0.5),
    "subclass": lambda f: f.__setitem__(3, Doubled(32, 8)),
    "forward": lambda f: setattr(f[2], "forward", torch.sin),
    "pruning": lambda f: prune.l1_unstructured(f[1], "weight", 0.5),
    "parametrization": lambda f: parametrizations.weight_norm(f[3]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_counts(edit, device):
    layers = nn.Sequential(*STACKS["perceptron"]()).double().to(device)
    fuse(torch.ones(1, 8, dtype=torch.float64, device=device), layers)
    EDITS[edit](layers)
    assert_as_called(layers, device, residual=True)


def test_a_global_hook_sees_every_layer():
    layers, seen = Fused(*STACKS["perceptron"]()), []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        layers(torch.ones(1, 8))
    assert seen == [*layers, layers]


def test_the_neighbours_of_an_edit_stay_fused():
    layers = Fused(*STACKS["perceptron"]())
    layers[2] = nn.Tanh()
    with Dispatched() as seen, torch.no_grad():
        layers(torch.empty(5, 8))
    assert seen.names[1:] == ["feed_forward", "tanh", "feed_forward"]


def test_second_derivatives_through_the_cast_before_a_convolution(device):
    def penalty_gradient(call):
        x = feat.clone().requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            out = call(x)
        (grad,) = torch.autograd.grad(out.sum(), conv.weight, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    torch.manual_seed(0)
    conv, feat = pa.nn.SubmanifoldConv(8, 8).to(device), torch.randn(70, 8, device=device)
    taps = conv.map(torch.randint(5, (70, 3), device=device))
    actual = penalty_gradient(lambda x: fuse(x, conv, level=taps, residual=x))
    assert_matches(actual, penalty_gradient(lambda x: x + conv(x, taps)), torch.bfloat16)


def test_under_a_checkpoint(device):
    def call(x):
        return layers(x.sin().exp(), residual=x)

    layers = Fused(*STACKS["perceptron"]()).to(device)
    x = torch.randn(9, 8, device=device, requires_grad=True)
    outs = checkpoint(call, x, use_reentrant=False), call(x)
    torch.testing.assert_close(*[torch.autograd.grad(out.sum(), x) for out in outs])


def test_frozen_parts_and_other_shapes(device):
    layers = Fused(*STACKS["perceptron"]()).to(device)
    layers[:2].requires_grad_(False)
    for shape in ((6, 8), (2, 3, 8)):
        x = torch.randn(shape, device=device)
        outs = layers(x, residual=x), x + nn.Sequential(*layers)(x)
        grads = [torch.autograd.grad(out.sin().sum(), [*layers[3].parameters()]) for out in outs]
        torch.testing.assert_close(*grads)


@pytest.mark.parametrize("channels", [32, 128])
def test_what_a_block_keeps_and_calls(channels, device):
    xyz = torch.rand(500, 3, device=device)
    pyramid = VoxelPyramid.of(pa.nn.voxelize(xyz, 0.1), xyz, None, 1)
    (level,) = pyramid.levels(["z"], pyramid.largest[None] * 0, [[64]], [True])
    block = Block(Stage(channels, 1, channels // 16, 64), 0, drop_path=0.1).to(device)
    feat, kept = torch.randn(500, channels, device=device, requires_grad=True), {}

    def keep(x):
        if x.is_floating_point() and x.shape[:1] == (500,) and x.numel() >= 500 * channels:
            kept[x.data_ptr()] = x.numel() // (500 * channels)
        return x

    grad = torch.ones_like(feat)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), Dispatched() as seen:
        with torch.autocast(device, torch.bfloat16):
            out = block(feat, level)
        torch.autograd.grad(out, [feat, *block.parameters()], grad)
    calls = [name for name in seen.names if name != "detach"]
    assert sum(kept.values()) <= 9
    assert len(calls) <= 20, calls


@pytest.mark.parametrize("rows", [0, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [5, 16])
def test_a_convolution_adds_the_gradient_of_its_residual(channels, dtype, rows, device):
    torch.manual_seed(0)
    conv, linear = pa.nn.SubmanifoldConv(channels, 7).to(device), nn.Linear(7, channels).to(device)
    x = torch.randn(rows, channels, device=device, requires_grad=True)
    taps = conv.map(torch.randint(5, (rows, 3), device=device))
    with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
        outs = fuse(x, conv, linear, level=taps, residual=x), x + linear(conv(x, taps))
    grads = [torch.autograd.grad(out.sin().sum(), [x, *conv.parameters()]) for out in outs]
    assert_matches(*grads, dtype)
