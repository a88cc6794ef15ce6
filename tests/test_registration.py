"""What PyTorch and a user's tools see of the operators."""

import doctest
import importlib
import pkgutil
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_pointattn as pa
from tests.process import run_python
from tests.samples import FLOATING, TINY, Sample, samples
from torch_pointattn import reference
from torch_pointattn._compare import differentiable, place
from torch_pointattn._inputs import OPERATORS


def registered_operators():
    names = torch._C._dispatch_get_all_op_names()
    prefix = "torch_pointattn::"
    return sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))


def test_every_public_operator_has_samples_and_a_reference():
    public = {name for name in registered_operators() if not name.startswith("_")}
    assert public == set(OPERATORS) == set(reference.__all__)
    assert set(pa.__all__) - {"Graph"} <= public


@samples("typical", "transposed", "no_edges", "no_batch")
def test_opcheck(sample, device):
    torch.library.opcheck(sample.overload, sample.arguments(device, torch.float64))


class PrivateCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name().startswith("torch_pointattn::_"):
            self.calls[op._opname] = op, args
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", [name for name in registered_operators() if name.startswith("_")])
def test_opcheck_of_private_operator(name, device):
    with PrivateCalls() as seen:
        for operator in (
            "edge_table_dot",
            "edge_softmax",
            "index_mul",
            "fuse_all_2d",
            "neighbor_attention",
        ):
            sample = Sample(operator, TINY)
            args = sample.arguments(device)
            loss, leaves = sample.function(*args).square().sum(), differentiable(args)
            grads = torch.autograd.grad(loss, leaves, create_graph=True)
            torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)
    op, args = seen.calls[name]
    torch.library.opcheck(op, place(args, device, torch.float64))


@samples("typical", operators=FLOATING)
def test_dropped_output_is_freed_at_once(sample):
    output = weakref.ref(sample.function(*sample.arguments("cpu")))
    assert output() is None


@samples("typical")
def test_inference_mode(sample, device):
    args = sample.arguments(device)
    with torch.inference_mode():
        output, *_ = tree_leaves(sample.overload(*args))
    torch.testing.assert_close(output, sample.function(*args))


@pytest.mark.parametrize(
    "module", [module.name for module in pkgutil.iter_modules(pa.ops.__path__)]
)
def test_docstring_examples(module):
    source = importlib.import_module(f"torch_pointattn.ops.{module}")
    assert doctest.testmod(source, extraglobs={"torch": torch}).failed == 0


def test_docstring_examples_of_graph():
    runner, names = doctest.DocTestRunner(), {"torch": torch, "Graph": pa.Graph}
    for example in doctest.DocTestFinder().find(pa.Graph, module=False, globs=names):
        runner.run(example)
    assert runner.tries > 0 == runner.failures


def test_self_check():
    result = run_python("-m", "torch_pointattn", TORCH_POINTATTN_CPU="portable")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "CPU kernels:  portable" in result.stdout
    assert result.stdout.count(" ok ") == len(OPERATORS) * (1 + torch.cuda.device_count())


@pytest.mark.parametrize("target", ["portable", "avx2"])
def test_narrower_instruction_set(target):
    tests = [f"tests/test_values.py::{name}" for name in ("test_values", "test_converters")]
    result = run_python("-m", "pytest", "-q", *tests, "-k", "cpu", TORCH_POINTATTN_CPU=target)
    assert result.returncode == 0, result.stdout[-3000:]


def test_unknown_instruction_set():
    result = run_python("-c", "import torch_pointattn", TORCH_POINTATTN_CPU="sse9")
    assert "TORCH_POINTATTN_CPU must be portable, avx2 or avx512, got sse9" in result.stderr
