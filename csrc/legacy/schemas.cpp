// The operators that keep the names and arguments of older extensions. Each is a composite of ours,
// written in torch_pointattn/ops/_legacy.py, and is decomposed by torch.compile and AOTInductor.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#ifndef POINTATTN_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_pointattn, m) {
  m.def(
      "dot_prod_with_idx_v3(Tensor q, Tensor index_q_offsets, SymInt n_max, Tensor k,"
      " Tensor index_k, Tensor table_q, Tensor table_k, Tensor rel_idx) -> Tensor");
  m.def(
      "attention_step2_with_rel_pos_value_v2(Tensor attn, Tensor v, Tensor index0_offsets,"
      " SymInt n_max, Tensor index1, Tensor table, Tensor rel_idx) -> Tensor");
  m.def(
      "attention_relation_step(Tensor query, Tensor key, Tensor weight, Tensor index_target,"
      " Tensor index_refer) -> Tensor");
  m.def(
      "attention_fusion_step(Tensor weight, Tensor value, Tensor index_target, Tensor index_refer)"
      " -> Tensor");
  m.def("index_mul_2d(Tensor in1, Tensor in2, Tensor idx1) -> Tensor");
  m.def(
      "relative_positioning_2d(Tensor logits, Tensor r_h, Tensor r_w, SymInt h_q, SymInt w_q,"
      " SymInt h_k, SymInt w_k, Tensor? mask=None) -> Tensor");
  m.def(
      "relative_positioning_3d(Tensor logits, Tensor r_t, Tensor r_h, Tensor r_w, SymInt t_q,"
      " SymInt h_q, SymInt w_q, SymInt t_k, SymInt h_k, SymInt w_k, Tensor? mask=None) -> Tensor");
  m.def(
      "fuse_all_2d(Tensor q, Tensor k, Tensor rh, Tensor rw, Tensor uk, Tensor uh, Tensor uw,"
      " Tensor? m, SymInt h_q, SymInt w_q, SymInt h_k, SymInt w_k, SymInt num_heads) -> Tensor");
}
#endif
