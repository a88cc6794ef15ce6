"""Our operators against what the original implementations returned."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_pointattn as pa
from tests.samples import assert_matches
from torch_pointattn._inputs import OPERATORS

RECORDING = dict(np.load(Path(__file__).parent / "data" / "legacy_golden.npz"))
CASES = json.loads(str(RECORDING["cases"]))
ops = torch.ops.torch_pointattn


def cases(*functions):
    chosen = {f"{c['function']}-{i}": c for i, c in enumerate(CASES) if c["function"] in functions}
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen.keys())


def load(values, device):
    def one(value):
        if not isinstance(value, dict):
            return value
        tensor = torch.tensor(RECORDING[value["tensor"]], device=device)
        return tensor.requires_grad_(tensor.is_floating_point())

    return [one(value) for value in values]


@cases(*OPERATORS)
def test_same_name(case, device):
    args = load(case["args"], device)
    actual = [getattr(ops, case["function"])(*args)]
    expected = load(case["outputs"], device)
    if "grad_output" in case:
        inputs = [args[int(position)] for position in case["grads"]]
        actual += torch.autograd.grad(actual, inputs, load([case["grad_output"]], device))
        expected += load(case["grads"].values(), device)
    assert_matches(actual, expected, torch.float32)


@cases("forward_2d", "forward_3d")
def test_relative_positioning(case, device):
    logits, *rest, use_mask = load(case["args"], device)
    axes = int(case["function"][-2])
    rel, mask, extents = rest[:axes], rest[axes], rest[axes + 1 :]
    op = getattr(ops, f"relative_positioning_{axes}d")
    actual = op(logits, *rel, *extents, mask if use_mask else None)
    torch.testing.assert_close([actual], load(case["outputs"], device))


@cases("backward_2d", "backward_3d")
def test_relative_positioning_backward(case, device):
    grad, *extents = load(case["args"], device)
    expected = load(case["outputs"], device)
    inputs = [torch.zeros_like(result, requires_grad=True) for result in expected]
    output = getattr(ops, f"relative_positioning_{len(extents) // 2}d")(*inputs, *extents, None)
    assert_matches(torch.autograd.grad(output, inputs, grad), expected, torch.float32)


@pytest.mark.parametrize("depth", [4, 8, 9, 16])
@pytest.mark.parametrize("curve", ["z", "z-trans", "hilbert", "hilbert-trans"])
def test_curves_of_point_transformer_v3(curve, depth, device):
    recording = np.load(Path(__file__).parent / "data" / "curves_golden.npz")
    voxels, codes = (torch.from_numpy(recording[f"{key}_{depth}"]) for key in ("grid", curve))
    windows = pa.curve_windows(voxels.to(device), None, 128, curve=curve, depth=depth)
    assert windows.order.tolist() == codes.argsort(stable=True).tolist()
    assert windows.ptr.tolist() == [0, 128, 256, 300]
