"""Schemas and exported graphs, which stored programs depend on.

After adding an operator, update the snapshots with EXPECTTEST_ACCEPT=1 and read the difference: a
released schema may only gain trailing arguments with defaults.
"""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.helpers.dispatch import registered_operators
from tests.helpers.programs import Call, export
from torch_pointattn.testing.inputs import OPERATORS

expecttest = pytest.importorskip("expecttest")


def test_schemas():
    ops = (getattr(torch.ops.torch_pointattn, name).default for name in registered_operators())
    expecttest.assert_expected_inline(
        "".join(f"{op._schema}\n".removeprefix("torch_pointattn::") for op in ops),
        """\
_aggregation_spread(Tensor grad, Tensor weight, Tensor idx, SymInt num_rows) -> (Tensor, Tensor)
_aggregation_weight_grad(Tensor grad, Tensor input, Tensor position, Tensor idx, SymInt period) -> Tensor
_ball_query(Tensor xyz, SymInt k, Tensor? ptr, Tensor? queries, Tensor? query_ptr, float min_radius, float max_radius, bool by_index) -> (Tensor, Tensor)
_bins_in_window(Tensor xyz, Tensor order, Tensor window_size, Tensor quant_size, float shift) -> Tensor
_column_sums(Tensor x, bool widened) -> Tensor
_curve_orders(Tensor voxels, Tensor ptr, Tensor depth, int[] curves) -> Tensor
_cut_patches(Tensor ptr, SymInt size, SymInt count, Tensor? cap=None) -> (Tensor, Tensor)
_edge_softmax_backward(Tensor grad, Tensor out, Tensor ptr) -> Tensor
_edge_table_grad(Tensor weight, Tensor x, Tensor index, Tensor rel, SymInt table_rows) -> Tensor
_feed_forward_backward(Tensor grad, int wanted, Tensor x, Tensor weight, Tensor? bias, Tensor? hidden_weight, Tensor? hidden_bias, Tensor? norm_weight, Tensor? norm_bias, Tensor? skip, Tensor? noise, float drop_rate, str norm, float eps, str activation, str? dtype) -> Tensor[]
_fold_norm(Tensor weight, Tensor bias, Tensor gain, Tensor shift, Tensor? mean, Tensor? variance, Tensor count, Tensor centre, Tensor squares, float eps) -> (Tensor, Tensor)
_fold_norm_backward(Tensor grad, Tensor weight, Tensor bias, Tensor gain, Tensor shift, Tensor? mean, Tensor? variance, Tensor count, Tensor centre, Tensor squares, float eps) -> (Tensor, Tensor)
_grid_bias_backward(Tensor grad, SymInt[] q_shape, SymInt[] k_shape) -> Tensor[]
_grid_logits(Tensor q, Tensor k, Tensor[] rel, SymInt[] q_shape, SymInt[] k_shape, Tensor? mask) -> Tensor
_group_backward(Tensor grad, Tensor index, SymInt num_rows) -> Tensor
_group_matrix(Tensor like, int groups, int channels, int run) -> Tensor
_group_relative(Tensor x, Tensor centres, Tensor idx) -> Tensor
_index_mul_backward(Tensor grad, Tensor x, Tensor y, Tensor index) -> (Tensor, Tensor)
_index_mul_double_backward(Tensor grad_grad_x, Tensor grad_grad_y, Tensor grad, Tensor x, Tensor y, Tensor index) -> (Tensor, Tensor, Tensor)
_index_mul_into(Tensor(a!) out, Tensor x, Tensor y, Tensor index) -> ()
_level_orders(Tensor voxels, Tensor ptr, Tensor depth, int[] curves, Tensor? choice) -> Tensor
_linear_norm_backward(Tensor grad, Tensor moments, int wanted, Tensor x, Tensor? weight, Tensor? bias, Tensor? norm_weight, Tensor? norm_bias, Tensor? residual, Tensor? mean, Tensor? variance, Tensor? noise, Tensor? valid, float drop_rate, str norm, float eps, str activation, bool widened, str? dtype) -> Tensor[]
_neighbor_attention_backward(Tensor grad, Tensor out, Tensor stats, Tensor rest, int[] wanted, Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor index, Tensor? rel, Tensor? table_q, Tensor? table_k, Tensor? table_v, Tensor? table_bias, Tensor? bias, float? scale) -> Tensor[]
_norm_line(Tensor bias, Tensor gain, Tensor shift, Tensor? mean, Tensor? variance, Tensor count, float eps, Tensor? sums) -> (Tensor, Tensor)
_norm_line_backward(Tensor grad, bool was_measured, Tensor? total, Tensor bias, Tensor gain, Tensor shift, Tensor moments, float eps) -> (Tensor, Tensor)
_position_logits(Tensor q, Tensor k, Tensor table_q, Tensor table_k, Tensor index_q, Tensor index_k, Tensor rel, bool content) -> Tensor
_qkv_attention(Tensor qkv, int heads, Tensor ptr, Tensor order, Tensor? key_start, float? scale, bool with_rest) -> (Tensor, Tensor, Tensor)
_qkv_attention_backward(Tensor grad, Tensor out, Tensor stats, Tensor rest, Tensor qkv, int heads, Tensor ptr, Tensor order, Tensor? key_start, float? scale) -> Tensor
_relation_partials(Tensor? edge, Tensor? q, Tensor k, Tensor? offsets, Tensor? mix, Tensor? affine, Tensor? drift, Tensor? hidden, Tensor? encoder, Tensor? index, Tensor? valid, str form, bool skips_missing, int[] wanted) -> Tensor[]
_sparse_conv_backward(Tensor grad, int wanted, Tensor? skip, Tensor x, Tensor weight, Tensor order, Tensor neighbors, Tensor repeats, Tensor? coarse_order, Tensor? coarse_neighbors, bool transposed, Tensor? bias) -> Tensor[]
_sparse_conv_input_grad(Tensor grad, Tensor weight, Tensor order, Tensor neighbors, Tensor repeats, Tensor? coarse_order, Tensor? coarse_neighbors, bool transposed) -> Tensor
_sparse_conv_weight_grad(Tensor grad, Tensor x, Tensor order, Tensor neighbors, Tensor repeats, Tensor? coarse_order, Tensor? coarse_neighbors, bool transposed, bool widened) -> Tensor
_stratified_bins(Tensor xyz, Tensor ptr, Tensor index, float size, float step) -> Tensor
_track_moments(Tensor moments, Tensor(a!) running_mean, Tensor(b!) running_var, Tensor(c!)? num_batches_tracked, float? momentum) -> ()
_voxel_levels(Tensor voxels, Tensor? ptr, int count) -> Tensor[]
_window_attention_backward(Tensor grad, Tensor out, Tensor stats, Tensor rest, int[] wanted, Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor order, Tensor? coords, Tensor? table_q, Tensor? table_k, Tensor? table_v, Tensor? table_bias, float? scale, Tensor? key_ptr=None, Tensor? key_order=None, Tensor? key_coords=None, Tensor? key_start=None) -> Tensor[]
_window_of_points(Tensor ptr, Tensor order) -> Tensor
aggregation(Tensor input, Tensor position, Tensor weight, Tensor idx) -> Tensor
attention_fusion_step(Tensor weight, Tensor value, Tensor index_target, Tensor index_refer) -> Tensor
attention_relation_step(Tensor query, Tensor key, Tensor weight, Tensor index_target, Tensor index_refer) -> Tensor
attention_step2_with_rel_pos_value_v2(Tensor attn, Tensor v, Tensor index0_offsets, SymInt n_max, Tensor index1, Tensor table, Tensor rel_idx) -> Tensor
batch_from_ptr(Tensor ptr, SymInt num_points) -> Tensor
connected_components(Tensor ptr, Tensor index, Tensor? labels=None) -> (Tensor, Tensor)
curve_windows(Tensor xyz, float? voxel, SymInt size, Tensor? ptr=None, str curve="hilbert", int? depth=None) -> (Tensor, Tensor, Tensor)
dot_prod_with_idx_v3(Tensor q, Tensor index_q_offsets, SymInt n_max, Tensor k, Tensor index_k, Tensor table_q, Tensor table_k, Tensor rel_idx) -> Tensor
edge_aggregate(Tensor weight, Tensor v, Tensor row, Tensor col, SymInt num_rows) -> Tensor
edge_dot(Tensor q, Tensor k, Tensor row, Tensor col) -> Tensor
edge_softmax(Tensor logits, Tensor ptr) -> Tensor
edge_table_aggregate(Tensor weight, Tensor table, Tensor index, Tensor rel, SymInt num_rows) -> Tensor
edge_table_dot(Tensor x, Tensor table, Tensor index, Tensor rel) -> Tensor
farthest_point_sample(Tensor xyz, Tensor? ptr=None, float? ratio=None, SymInt? count=None, Tensor? counts=None, Tensor? start=None) -> (Tensor, Tensor)
feed_forward(Tensor x, Tensor weight, Tensor? bias=None, Tensor? hidden_weight=None, Tensor? hidden_bias=None, Tensor? norm_weight=None, Tensor? norm_bias=None, Tensor? residual=None, Tensor? noise=None, float drop_rate=0., str norm="none", float eps=1.0000000000000001e-05, str activation="none", str? dtype=None) -> Tensor
fuse_all_2d(Tensor q, Tensor k, Tensor rh, Tensor rw, Tensor uk, Tensor uh, Tensor uw, Tensor? m, SymInt h_q, SymInt w_q, SymInt h_k, SymInt w_k, SymInt num_heads) -> Tensor
generative_map(Tensor voxels, int[] kernel_size, int[] stride, Tensor? ptr=None, int[] padding=[0], int[] dilation=[1], SymInt[]? out_shape=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)
grid_bias(Tensor logits, Tensor[] rel, SymInt[] q_shape, SymInt[] k_shape, Tensor? mask=None) -> Tensor
group(Tensor x, Tensor index) -> Tensor
index_mul(Tensor x, Tensor y, Tensor index) -> Tensor
index_mul_2d(Tensor in1, Tensor in2, Tensor idx1) -> Tensor
interpolate(Tensor x, Tensor index, Tensor distance) -> (Tensor, Tensor)
knn(Tensor xyz, SymInt k, Tensor? ptr=None, Tensor? queries=None, Tensor? query_ptr=None, float? radius=None, bool exclude_self=False) -> (Tensor, Tensor)
linear_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, Tensor? norm_weight=None, Tensor? norm_bias=None, Tensor? residual=None, Tensor? mean=None, Tensor? variance=None, Tensor? noise=None, Tensor? valid=None, float drop_rate=0., str norm="layer", float eps=1.0000000000000001e-05, str activation="none", bool widened=False, str? dtype=None) -> (Tensor, Tensor)
neighbor_attention(Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor index, Tensor? rel=None, Tensor? table_q=None, Tensor? table_k=None, Tensor? table_v=None, Tensor? table_bias=None, Tensor? bias=None, float? scale=None, bool with_rest=True) -> (Tensor, Tensor, Tensor)
pool(Tensor x, Tensor ptr, Tensor index, str reduce) -> (Tensor, Tensor)
ptr_from_batch(Tensor batch, SymInt num_clouds) -> Tensor
ptr_from_offset(Tensor offset) -> Tensor
radius_graph(Tensor xyz, float radius, Tensor? ptr=None, Tensor? queries=None, Tensor? query_ptr=None, SymInt? max_neighbors=None) -> (Tensor, Tensor)
relative_bins(Tensor xyz, Tensor ptr, Tensor index, float extent, float step, Tensor? queries=None) -> Tensor
relative_positioning_2d(Tensor logits, Tensor r_h, Tensor r_w, SymInt h_q, SymInt w_q, SymInt h_k, SymInt w_k, Tensor? mask=None) -> Tensor
relative_positioning_3d(Tensor logits, Tensor r_t, Tensor r_h, Tensor r_w, SymInt t_q, SymInt h_q, SymInt w_q, SymInt t_k, SymInt h_k, SymInt w_k, Tensor? mask=None) -> Tensor
rotary(Tensor x, Tensor positions, Tensor frequencies, int? heads=None, bool inverse=False) -> Tensor
sparse_conv(Tensor x, Tensor weight, Tensor order, Tensor neighbors, Tensor repeats, Tensor? coarse_order=None, Tensor? coarse_neighbors=None, bool transposed=False, Tensor? bias=None) -> Tensor
stratified_graph(Tensor xyz, float size, Tensor samples, Tensor? ptr=None, float shift=0., float? step=None, Tensor? origin=None) -> (Tensor, Tensor, Tensor)
strided_map(Tensor voxels, int[] kernel_size, int[] stride, Tensor? ptr=None, int[] padding=[0], int[] dilation=[1], SymInt[]? shape=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)
submanifold_map(Tensor voxels, int[] kernel_size, Tensor? ptr=None, int[] dilation=[1]) -> (Tensor, Tensor, Tensor)
subtraction(Tensor input1, Tensor input2, Tensor idx) -> Tensor
unpool(Tensor x, Tensor ptr, Tensor index, SymInt num_points) -> Tensor
voxel_sample(Tensor xyz, float[] size, Tensor priority, Tensor? ptr=None, Tensor? origin=None) -> (Tensor, Tensor, Tensor, Tensor)
voxel_windows(Tensor xyz, float[] size, Tensor? ptr=None, float shift=0., int[]? bins=None, Tensor? origin=None) -> (Tensor, Tensor, Tensor)
window_attention(Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor order, Tensor? coords=None, Tensor? table_q=None, Tensor? table_k=None, Tensor? table_v=None, Tensor? table_bias=None, float? scale=None, bool with_rest=True, Tensor? key_ptr=None, Tensor? key_order=None, Tensor? key_coords=None, Tensor? key_start=None) -> (Tensor, Tensor, Tensor)
""",
    )


def our_calls(program):
    """Our operators in a graph, with their results' types; stock ones vary with the version."""
    for node in program.graph.nodes:
        if str(node.target).startswith("torch_pointattn."):
            result, *_ = tree_leaves(node.meta["val"])
            sizes = ", ".join(str(n) if isinstance(n, int) else "?" for n in result.shape)
            yield f"{node.target._opname} -> {str(result.dtype).removeprefix('torch.')}[{sizes}]"


def test_exported_graphs():
    lines = []
    for operator in OPERATORS:
        program = export(Call(operator), "cpu")
        whole, parts = list(our_calls(program)), list(our_calls(program.run_decompositions()))
        lines += whole + ([f"    {part}" for part in parts] if parts != whole else [])
    expecttest.assert_expected_inline(
        "\n".join(lines) + "\n",
        """\
edge_dot -> float32[?, 3]
edge_aggregate -> float32[?, 3, 16]
edge_table_dot -> float32[?, 3]
edge_table_aggregate -> float32[?, 3, 16]
edge_softmax -> float32[?, 3]
neighbor_attention -> float32[?, 3, 16]
window_attention -> float32[?, 3, 16]
sparse_conv -> float32[?, 48]
feed_forward -> float32[?, 48]
linear_norm -> float32[?, 48]
rotary -> float32[?, 3, 18]
index_mul -> float32[?, 3, 16]
group -> float32[?, ?, 3, 16]
pool -> float32[?, 3, 16]
unpool -> float32[?, 3, 16]
interpolate -> float32[?, 3, 16]
grid_bias -> float32[?, 56, 330]
ptr_from_offset -> int32[?]
ptr_from_batch -> int32[?]
batch_from_ptr -> int32[?]
dot_prod_with_idx_v3 -> float32[?, 3]
    batch_from_ptr -> int32[?]
    _position_logits -> float32[?, 3]
attention_step2_with_rel_pos_value_v2 -> float32[?, 3, 16]
    batch_from_ptr -> int32[?]
    edge_aggregate -> float32[?, 3, 16]
    edge_table_aggregate -> float32[?, 3, 16]
attention_relation_step -> float32[?, 3]
    edge_dot -> float32[?, 3]
attention_fusion_step -> float32[?, 3, 16]
    edge_aggregate -> float32[?, 3, 16]
subtraction -> float32[?, ?, 48]
aggregation -> float32[?, 48]
index_mul_2d -> float32[?, 48]
    index_mul -> float32[?, 48]
relative_positioning_2d -> float32[?, 28, 66]
    grid_bias -> float32[?, 28, 66]
relative_positioning_3d -> float32[?, 56, 330]
    grid_bias -> float32[?, 56, 330]
fuse_all_2d -> float32[?, 28, 66]
    _grid_logits -> float32[?, 28, 66]
""",
    )
