#include <torch/csrc/stable/ops.h>

#include "attention/graph/cuda/edge_sums.cuh"
#include "segment/edge/kernels.h"
#include "segment/ptr/kernels.h"

namespace pointattn::attention::graph {

EdgeSums::EdgeSums(const GraphParams& params) {
  const Tensor& q = *params.queries.q;
  for (int t = 0; t < kTables; ++t) {
    if (!params.dterms.tables[t]) continue;
    factors[t] = empty(q, {params.index.view.size, q.size(1)}, acc_type(q));
  }
}

void EdgeSums::store(const GraphParams& params) const {
  const Tensor& q = *params.queries.q;
  const Index rows(empty(params.ptr.tensor, {params.index.view.size}), -1, q.size(0));
  segment::ptr::Kernels<Target::cuda>::batch_from_ptr(params.ptr.view, rows.tensor);
  const Tensor vectors[] = {
      q, *params.keys.k, *params.queries.dout,
      torch::stable::fill_(empty(q, {q.size(0), q.size(1), 1}, acc_type(q)), 1)};
  for (int t = 0; t < kTables; ++t) {
    if (!factors[t]) continue;
    Tensor target = *params.dterms.tables[t];
    const Tensor sums = segment::edge::sum_by_table_row<Target::cuda>(
        *factors[t], cast(vectors[t], acc_type(q)), t == kTableK ? params.index : rows, *params.rel,
        params.rows);
    torch::stable::copy_(target, torch::stable::view(sums, target.sizes()));
  }
}

}  // namespace pointattn::attention::graph
