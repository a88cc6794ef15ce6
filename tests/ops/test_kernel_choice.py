"""The tuned CUDA kernels take the calls that they are meant for, and each is right by itself."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from tests.helpers.dispatch import Calls
from tests.helpers.kernels import KERNELS, watch
from tests.helpers.samples import SAMPLES, assert_matches, samples
from torch_pointattn import _libraries
from torch_pointattn.testing.compare import output_and_gradients

# A sample, its type, and the kernels that can serve it, with the one that should coming first.
CHOICES = [
    ("plain", float32, "graph.plain", "graph.cached"),
    ("biases", bfloat16, "graph.plain", "graph.cached"),
    ("cubic", float32, "graph.staged.cubic", "graph.staged", "graph.cached"),
    ("cubic", float16, "graph.staged.cubic", "graph.staged", "graph.cached"),
    ("table_3x64x32", float32, "graph.staged.cubic", "graph.staged", "graph.cached"),
    ("table_3x64x96", bfloat16, "graph.staged.cubic", "graph.staged", "graph.cached"),
    ("table_2x64x16", bfloat16, "graph.staged", "graph.cached"),
    ("table_2x5000x16", float32, "graph.cached"),
    ("typical", float64, "graph.cached"),
    *(
        choice
        for channels in (16, 32, 64)
        for choice in (
            (f"mixed_plain_{channels}", bfloat16, "window.plain", "window.general"),
            (f"mixed_plain_{channels}", float32, "window.plain", "window.general"),
            (f"mixed_bias_{channels}", float16, "window.bias", "window.general"),
            (f"mixed_tables_{channels}", bfloat16, "window.tables", "window.general"),
            (f"mixed_tables_{channels}", float32, "window.lookup", "window.general"),
        )
    ),
    ("cubic", float16, "window.tables.cubic", "window.tables", "window.general"),
    ("cubic", float32, "window.lookup.cubic", "window.lookup", "window.general"),
    ("large_plain_16", float16, "window.plain.one_pass", "window.plain", "window.general"),
    ("packed_patches", bfloat16, "window.plain.one_pass", "window.plain", "window.general"),
    ("fed_plain_16", float16, "window.plain.one_pass", "window.plain.fed", "window.plain"),
    *((f"fed_plain_{x}", bfloat16, "window.plain.fed", "window.plain") for x in (64, 128)),
    ("wide_plain", bfloat16, "window.plain"),
    ("cubic_long", bfloat16, "window.tables.cubic", "window.tables"),
    *((name, bfloat16, "window.tables") for name in ("clamped", "six_axes", "tables_96")),
    *((name, bfloat16, "window.bias") for name in ("bias_129", "bias_96", "borrowed_bias")),
    ("bias_of_nine_axes", bfloat16, "window.general"),
    ("typical", float64, "window.general"),
]

# GPUs before Hopper lack the shared memory or the instructions for some of the tuned kernels.
needs_hopper = pytest.mark.skipif(
    "_libraries.VARIANT or torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9"
)


def run(name, dtype, kernel, device, force):
    operator = next(operator for operator, names in KERNELS.items() if kernel in names)
    sample = SAMPLES[operator, name]
    args = sample.arguments(device, dtype)
    with watch(force) as seen:
        actual = output_and_gradients(sample.function, args)
    assert_matches(actual, sample.expected(args), dtype)
    return seen


def test_every_kernel_is_someones_first_choice():
    assert {row[2] for row in CHOICES} == {name for names in KERNELS.values() for name in names}


@needs_hopper
@pytest.mark.parametrize(("name", "dtype", "kernel"), [row[:3] for row in CHOICES], ids=str)
def test_first_choice(name, dtype, kernel, cuda):
    seen = run(name, dtype, kernel, cuda, None)
    assert kernel in seen
    assert len(seen) > 1
    assert all(kernel.startswith(other.removesuffix(".fed")) for other in seen)


@pytest.mark.parametrize(
    ("name", "dtype", "kernel"), [(*row[:2], x) for row in CHOICES for x in row[3:]], ids=str
)
def test_forced(name, dtype, kernel, cuda):
    allowed = {kernel, "graph.cached", "window.general"} if _libraries.VARIANT else {kernel}
    seen = set(run(name, dtype, kernel, cuda, kernel))
    assert seen
    assert (
        seen <= allowed | {kernel.removesuffix(".fed")}
        or torch.cuda.get_device_capability()[0] != 9
    )


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("mixed_plain_16", "window.plain"), ("patches", "window.bias"), ("cubic", "window.tables")],
)
def test_smaller_gpus_keep_their_tensor_cores(name, kernel, cuda):
    """`make older-gpus` runs this as they would. Only plain attention has them on sm_75."""
    is_turing = _libraries.VARIANT == "sm_75" or torch.cuda.get_device_capability() < (8, 0)
    expected = "window.general" if is_turing and kernel != "window.plain" else kernel
    assert all(x.startswith(expected) for x in run(name, float16, kernel, cuda, None))


@needs_hopper
def test_outlier_leaves_the_other_windows_as_they_were(cuda):
    sample = SAMPLES["window_attention", "cubic"]
    args = sample.arguments(cuda, bfloat16)
    before, order = output_and_gradients(sample.function, args), args[4]
    args[5][order[0]] = 1000
    with watch() as seen:
        after = output_and_gradients(sample.function, args)
    assert {"window.tables.cubic", "window.general"} <= set(seen)
    assert_matches(after, sample.expected(args), bfloat16)
    assert all(
        torch.equal(x[order[128:]], y[order[128:]]) for x, y in zip(before[:4], after, strict=False)
    )


def test_unknown_kernel():
    with pytest.raises(ValueError, match="got fastest"), watch("fastest"):
        pass


@samples("typical", operators=tuple(KERNELS))
def test_inference_keeps_no_rounding_error(sample, device):
    """Only the backward pass needs what rounding the output to a half type has lost."""
    args = sample.arguments(device, bfloat16)
    sizes = []
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), Calls() as seen:
            sample.function(*args)
        op, given = seen.calls[sample.operator]
        with torch.no_grad():
            sizes.append(sum(x.numel() for x in op(*given)))
    assert sizes[0] - sizes[1] == args[0].numel()
