"""What PyTorch and a user's tools see of the operators."""

import doctest
import importlib
import pkgutil
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_pointattn as pa
from tests.helpers.calls import arguments, results
from tests.helpers.dispatch import Calls, registered_operators
from tests.helpers.models import small_ptv3
from tests.helpers.process import run_python
from tests.helpers.samples import FLOATING, TINY, Sample, samples
from torch_pointattn import _libraries, reference
from torch_pointattn._torch_internals import map_tensors
from torch_pointattn.testing.compare import differentiable, place
from torch_pointattn.testing.inputs import GEOMETRY, OPERATORS, draw_clouds

# Their callers take a formula in their place when a backward pass is recorded.
_WITHOUT_DERIVATIVES = (
    "_feed_forward",
    "_linear_norm",
    "_qkv_attention_",
    "_fold_norm_",
    "_norm_line",
    "_sparse_conv_backward",
)


def test_every_public_operator_has_samples_and_a_reference():
    public = {name for name in registered_operators() if not name.startswith("_")}
    assert public == {*OPERATORS, *GEOMETRY} == set(reference.__all__)
    composed = {"pool_neighbors", "lovasz_softmax"}
    assert set(pa.__all__) - {"Graph", "KernelMap", "Patches", "Windows"} - composed <= public


def test_no_schema_has_one_of_pytorchs_enums():
    """In PyTorch 2.10 and 2.11, a package would pass the operator another member of it."""
    for name in registered_operators():
        schema = str(getattr(torch.ops.torch_pointattn, name).default._schema)
        assert not any(kind in schema for kind in ("ScalarType", "Layout", "MemoryFormat")), name


@samples("typical", "transposed", "no_edges", "no_batch", "max_typical")
def test_opcheck(sample, device):
    torch.library.opcheck(sample.overload, sample.arguments(device, torch.float64))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=["float16", "float64"])
@pytest.mark.parametrize("name", GEOMETRY)
def test_opcheck_of_geometry(name, device, dtype):
    xyz, ptr = place(draw_clouds(20, 31), device, dtype)
    with Calls() as seen:
        result = GEOMETRY[name](getattr(pa, name), xyz, ptr)
    assert len(differentiable(result)) == (name == "knn")
    op, args = seen.calls[name]
    # opcheck cannot differentiate a result whose first part is an index.
    torch.library.opcheck(op, (args[0].detach(), *args[1:]) if name == "knn" else args)


@pytest.mark.parametrize("name", [name for name in registered_operators() if name.startswith("_")])
def test_opcheck_of_private_operator(name, device):
    with Calls() as seen:
        xyz, ptr = (x.to(device) for x in draw_clouds(9))
        pa.voxel_windows(xyz, 0.5).to_graph()
        torch.ops.torch_pointattn._curve_orders((9 * xyz).int(), ptr, ptr[0] + 4, [2])
        model = small_ptv3("PT-v3m1").to(device)
        model(xyz.repeat(1, 2), xyz, ptr, voxels=(9 * xyz).int()).sum().backward()
        pa.compat.pointops.ball_query_and_group(
            xyz, xyz, ptr[1:], None, None, None, 0.5, 0, 3, True
        )
        pa.compat.index_mul_2d.float_forward(xyz[:2].clone(), xyz, xyz[:2], ptr % 9)
        pa.nn.StratifiedAttention(3, 1, 1, 1).to(device)(
            xyz, xyz, pa.stratified_graph(xyz, 1, ptr[:1])
        )
        pa.nn.PointTransformerLayer(3, 4, 2).to(device)(
            xyz, xyz, pa.knn(xyz, 3)[0]
        ).sum().backward()
        results("sptr.sparse_self_attention", arguments("sptr.sparse_self_attention", device))
        results("sptr.dot_prod_with_idx_all", arguments("sptr.dot_prod_with_idx_all", device))
        for operator in (
            "edge_table_dot",
            "edge_softmax",
            "index_mul",
            "fuse_all_2d",
            "group",
            "aggregation",
            "neighbor_attention",
            "window_attention",
            "sparse_conv",
        ):
            sample = Sample(operator, TINY)
            args = sample.arguments(device)
            loss, leaves = sample.function(*args).square().sum(), differentiable(args)
            grads = torch.autograd.grad(loss, leaves, create_graph=True)
            torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)
    op, args = seen.calls[name]
    as_called = op._schema.is_mutable or name == "_bins_in_window"  # whose sizes stay on the host
    args = args if as_called else place(args, device, torch.float64)
    is_recorded = not name.startswith(_WITHOUT_DERIVATIVES)
    torch.library.opcheck(op, args if is_recorded else map_tensors(torch.Tensor.detach, args))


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


@pytest.mark.parametrize("structure", [pa.Graph, pa.Windows])
def test_docstring_examples_of_structure(structure):
    runner, names = doctest.DocTestRunner(), {"torch": torch, structure.__name__: structure}
    for example in doctest.DocTestFinder().find(structure, module=False, globs=names):
        runner.run(example)
    assert runner.tries > 0 == runner.failures


def test_self_check():
    narrowest = _libraries.built_cpus().split()[0]
    result = run_python("-m", "torch_pointattn", TORCH_POINTATTN_CPU=narrowest)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"CPU kernels:  {narrowest}" in result.stdout
    assert result.stdout.count(" ok ") == len(reference.__all__) * (1 + torch.cuda.device_count())


@pytest.mark.parametrize("target", ["portable", "avx2"])
def test_narrower_instruction_set(target):
    if target not in _libraries.built_cpus().split()[:-1]:
        pytest.skip("not built; set TORCH_POINTATTN_NATIVE=0")
    tests = [f"tests/ops/test_values.py::{name}" for name in ("test_values", "test_converters")]
    tests += [
        f"tests/ops/test_geometry.py::test_{x}" for x in ("equals_brute_force", "knn_options")
    ]
    tests += ["tests/nn/test_vector_attention.py::test_recording"]
    result = run_python("-m", "pytest", "-q", *tests, "-k", "cpu", TORCH_POINTATTN_CPU=target)
    assert result.returncode == 0, result.stdout[-3000:]


def test_compat_loads_on_first_use():
    loaded = "print('torch_pointattn.compat' in sys.modules)"
    result = run_python("-c", f"import sys, torch_pointattn as pa; {loaded}; pa.compat; {loaded}")
    assert result.stdout.split() == ["False", "True"]


def test_unknown_instruction_set():
    result = run_python("-c", "import torch_pointattn", TORCH_POINTATTN_CPU="sse9")
    assert "TORCH_POINTATTN_CPU must be portable, avx2 or avx512, got sse9" in result.stderr


def test_a_function_shows_its_operator_to_an_override_and_to_the_tracer():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *rest):
            seen.append(function)
            return super().__torch_function__(function, *rest)

    x, index, seen = torch.ones(3, 2, requires_grad=True), torch.tensor([2, 0]), []
    assert type(pa.group(x.as_subclass(Watched), index)) is Watched
    assert torch.ops.torch_pointattn.group.default in seen
    assert "torch_pointattn::group" in str(torch.jit.trace(pa.group, (x, index)).graph)
