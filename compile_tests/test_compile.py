"""torch.compile with fullgraph=True, forward and backward."""

from dataclasses import replace

import pytest
import torch

import torch_pointattn as pa
from tests.helpers.programs import (
    OTHER,
    TRACED,
    arguments,
    assert_same_as_eager,
    compiled,
    each_operator,
)
from tests.helpers.samples import SAMPLES, assert_matches, samples
from torch_pointattn.testing.compare import find_operator, output_and_gradients, place

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@each_operator
def test_one_graph_serves_every_size(operator, device):
    eager = find_operator(operator)
    function = compiled(eager, dynamic=True)
    assert_same_as_eager(function, eager, arguments(operator, TRACED, device))
    other_grids = replace(OTHER, q_shape=(3, 2, 9), k_shape=(4, 5, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(function, eager, arguments(operator, other_grids, device))


@samples("typical", "transposed", "missing", "no_edges", "no_points", "no_batch", "mask_QK")
def test_traced_forward_and_backward(sample, device):
    args = sample.arguments(device)
    actual = output_and_gradients(compiled(sample.function, backend="aot_eager"), args)
    assert_matches(actual, sample.expected(args), torch.float32)


def attention(q, k, table, ptr, col, rel):
    row = pa.batch_from_ptr(ptr, col.shape[0])
    weight = pa.edge_softmax(
        pa.edge_dot(q, k, row, col) + pa.edge_table_dot(q, table, row, rel), ptr
    )
    return pa.edge_aggregate(weight, k, row, col, q.shape[0])


def attention_arguments(device):
    q, ptr, _, k, col, table, _, rel = SAMPLES["dot_prod_with_idx_v3", "typical"].arguments(device)
    return q, k, table.detach().movedim(3, 0).requires_grad_(), ptr, col, rel


def test_autocast_inside_the_graph(device):
    eager = torch.autocast(device, torch.bfloat16)(attention)
    function, args = compiled(eager), attention_arguments(device)
    assert function(*args).dtype == torch.bfloat16
    assert_same_as_eager(function, eager, args, torch.bfloat16)


def test_edge_count_that_depends_on_the_data(device):
    def pruned(q, k, table, ptr, col, rel):
        kept = (col % 3 > 0).nonzero()[:, 0]
        ptr = pa.ptr_from_batch(pa.batch_from_ptr(ptr, col.shape[0])[kept], q.shape[0])
        return attention(q, k, table, ptr, col[kept], rel[kept])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_as_eager(compiled(pruned), pruned, attention_arguments(device))


def test_func_grad_inside_the_graph(device):
    def gradient(q, *rest):
        return torch.func.grad(lambda q: attention(q, *rest).square().sum())(q)

    args = [arg.detach() for arg in attention_arguments(device)]
    assert_same_as_eager(compiled(gradient, backend="aot_eager"), gradient, args)


@pytest.mark.parametrize("source", ["neighbors", "edges", "pruned edges"])
def test_graph_built_inside(source, device):
    def attend(x, table, index, rel):
        if source == "neighbors":
            graph = pa.Graph.from_neighbors(index, rel=rel)
        else:
            row, col, rel = index.flatten().flip(0), index.flatten(), rel.flatten(0, 1)
            if source == "pruned edges":
                kept = (col % 3 > 0).nonzero()[:, 0]
                row, col, rel = row[kept], col[kept], rel[kept]
            graph = pa.Graph.from_edges(row, col, x.shape[0], rel=rel)
        return pa.neighbor_attention(*x.unbind(1), graph, table_k=table, scale=x.shape[3] ** -0.7)

    def inputs(points):
        torch.manual_seed(0)
        x, table = torch.randn(points, 3, 2, 16), torch.randn(4, 7, 2, 16)
        index, rel = torch.randint(points, (points, 5)), torch.randint(7, (points, 5, 4))
        return place((x, table, index, rel), device, torch.float32)

    function = compiled(attend, dynamic=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_as_eager(function, attend, inputs(11))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same_as_eager(function, attend, inputs(30))


def test_grid_built_inside(device):
    def attend(images, table):
        windows = pa.Windows.grid(images.shape[0], images.shape[1:3], device=images.device)
        return pa.window_attention(*images.flatten(0, 2).unbind(1), windows, table_q=table)

    def inputs(*sizes):
        torch.manual_seed(0)
        return place(
            (torch.randn(*sizes, 3, 2, 16), torch.randn(2, 19, 2, 16)), device, torch.float32
        )

    function = compiled(attend, dynamic=True)
    assert_same_as_eager(function, attend, inputs(4, 5, 6))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(function, attend, inputs(5, 9, 7))


@pytest.mark.parametrize("operator", ["neighbor_attention", "window_attention"])
def test_fused_attention_under_autocast(operator, device):
    sample = SAMPLES[operator, "typical"]
    eager = torch.autocast(device, torch.bfloat16)(sample.function)
    function, args = compiled(eager), sample.arguments(device)
    assert function(*args).dtype == torch.bfloat16
    assert_same_as_eager(function, eager, args, torch.bfloat16)


@torch._inductor.config.patch(fx_graph_cache=False)
def test_an_operator_after_many_residuals_is_lowered_without_printing_them(monkeypatch):
    """PyTorch 2.11 printed each path to it, and never finished with the demo's network."""

    @torch.library.custom_op("test_compile::new_to_inductor", mutates_args=())
    def new_to_inductor(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    def network(x, weight):
        for _ in range(40):
            x = pa.feed_forward(x, weight, residual=x)
        return new_to_inductor(x)

    new_to_inductor.register_fake(torch.empty_like)
    monkeypatch.setattr("torch._inductor.ir.ExternKernel.__str__", lambda _: pytest.fail("printed"))
    args = torch.randn(5, 4), torch.randn(4, 4) / 40
    assert torch.equal(compiled(network)(*args), network(*args))
