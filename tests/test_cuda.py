"""Streams, graph capture, and sizes past 32 bits."""

import pytest
import torch

import torch_pointattn as pa
from tests.samples import FLOATING, assert_matches, samples
from torch_pointattn._compare import differentiable


def forward_and_backward(sample, args):
    output, leaves = sample.function(*args), differentiable(args)
    grads = torch.autograd.grad(output, leaves, output.detach().cos()) if leaves else ()
    return [output.detach(), *grads]


@samples("typical", operators=FLOATING)
def test_inputs_written_on_a_side_stream(sample, cuda):
    expected = forward_and_backward(sample, sample.arguments(cuda, torch.float64))
    with torch.cuda.stream(torch.cuda.Stream()):
        args = sample.arguments(cuda, torch.float64)
        leaves = [leaf.detach().neg_() for leaf in differentiable(args)]
        torch.cuda._sleep(20_000_000)
        for leaf in leaves:
            leaf.neg_()
        actual = forward_and_backward(sample, args)
    torch.cuda.synchronize()
    assert_matches(actual, expected, torch.float64)


@pytest.mark.parametrize("mode", ["atomic", "deterministic"])
@samples("typical")
def test_graph_capture(sample, cuda, mode, request):
    if mode == "deterministic":
        request.getfixturevalue(mode)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        args = sample.arguments(cuda, torch.float64)
        forward_and_backward(sample, args)
        with torch.cuda.graph(graph, stream=stream):
            actual = forward_and_backward(sample, args)
        for leaf in differentiable(args):
            leaf.detach().sin_()
        graph.replay()
        graph.replay()
        assert_matches(actual, forward_and_backward(sample, args), torch.float64)


@pytest.fixture
def big_gpu(cuda):
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    yield cuda
    torch.cuda.empty_cache()


def test_index_mul_past_32_bits(big_gpu):
    edges = 2**26 + 5  # also more than one launch takes
    x = torch.tensor([[2.0], [3.0]], device=big_gpu).half().repeat(1, 32).requires_grad_()
    y = torch.zeros(edges, 32, dtype=torch.float16, device=big_gpu)
    index = torch.zeros(edges, dtype=torch.int32, device=big_gpu)
    y[-1], index[-1] = 5, 1
    out = pa.index_mul(x, y.requires_grad_(), index)
    grad_x, grad_y = torch.autograd.grad(out, [x, y], y.detach())
    assert [row[-1].item() for row in (out[-1], grad_y[-1], *grad_x)] == [15, 15, 0, 25]


def test_aggregate_past_32_bits(big_gpu):
    rows = 2**25 + 1
    row, col = torch.tensor([[rows - 1], [0]], device=big_gpu)
    v = torch.full((1, 1, 64), 3.0, device=big_gpu)
    out = pa.edge_aggregate(torch.full((1, 1), 2.0, device=big_gpu), v, row, col, rows)
    assert (out[-1] == 6).all()
    assert pa.edge_dot(out, v, row, col).item() == 6 * 3 * 64


@pytest.mark.parametrize("mode", ["atomic", "deterministic"])
def test_more_edges_than_one_launch_takes(big_gpu, mode, request):
    if mode == "deterministic":
        request.getfixturevalue(mode)
    edges = 2**26 + 1000
    index = torch.arange(edges, dtype=torch.int32, device=big_gpu) % 1000
    rel = torch.zeros(edges, 1, dtype=torch.uint8, device=big_gpu)
    weight = torch.zeros(edges, 1, device=big_gpu)
    rel[-1000:], weight[-2000:] = 1, 1
    table = torch.tensor([2.0, 3.0], device=big_gpu).view(1, 2, 1, 1).requires_grad_()
    out = pa.edge_table_aggregate(weight.requires_grad_(), table, index, rel, 1000)
    grad_weight, grad_table = torch.autograd.grad(out.sum(), [weight, table])
    assert (out == 5).all()
    assert grad_weight[[0, -1001, -1000, -1], 0].tolist() == [2, 2, 3, 3]
    assert grad_table.flatten().tolist() == [1000, 1000]
