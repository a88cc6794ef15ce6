// The two trilinear forms over edges, with an operator for each of their partial derivatives:
//   sum_e weight[e] * dot(q[row[e]], k[col[e]])   and   sum_e weight[e] * dot(x[index[e]], T(e)).
#include <torch/csrc/stable/ops.h>

#include "core/checks.h"
#include "core/library.h"
#include "segment/edge/kernels.h"

namespace pointattn::segment::edge {
namespace {

void check_table_size(const Checks& check, int64_t axes, int64_t rows) {
  if (axes < 1 || axes > kMaxAxes)
    check.fail("table must have 1 to ", kMaxAxes, " axes, got ", axes);
  check.count("the number of table rows", rows);
  check.count("the number of table rows", axes * rows);
}

// `table` has passed its own check.
Lookup table_lookup(const Checks& check, const Tensor& table, const Tensor& rel, int64_t edges) {
  const int64_t axes = table.size(0), rows = table.size(1);
  check_table_size(check, axes, rows);
  return {table, check.rel(rel, edges, axes, {"index", "table"}, rows), static_cast<int>(axes)};
}

Tensor dot(const Tensor& x, const Index& index, const Lookup& lookup) {
  const Tensor out = empty(x, {index.view.size, x.size(1)});
  on_target([&](auto target) { Kernels<target>::dot(x, index.view, lookup, out); });
  return out;
}

Tensor aggregate(const Tensor& weight, const Index& index, const Lookup& lookup) {
  const Tensor out =
      empty(weight, {index.view.limit, weight.size(1), lookup.source.size(-1)}, acc_type(weight));
  on_target([&](auto target) {
    Kernels<target>::aggregate(weight, index.view, lookup, out, deterministic_algorithms());
  });
  return cast(out, weight.scalar_type());
}

Tensor edge_dot(Tensor q, Tensor k, const Tensor& row, const Tensor& col) {
  const Checks check("edge_dot", "q", q);
  q = check.features("q", q, {"N", "H", "D"});
  k = check.features("k", k, {"M", q.size(1), q.size(2)}, "q");
  const Index rows = check.index("row", row, "E", nullptr, -1, q.size(0));
  return dot(q, rows, {k, check.index("col", col, row.size(0), "row", -1, k.size(0)), 1});
}

Tensor edge_aggregate(Tensor weight, Tensor v, const Tensor& row, const Tensor& col,
                      int64_t num_rows) {
  const Checks check("edge_aggregate", "weight", weight);
  weight = check.features("weight", weight, {"E", "H"});
  v = check.features("v", v, {"M", weight.size(1), "D"}, "weight");
  check.count("num_rows", num_rows);
  const Index rows = check.index("row", row, weight.size(0), "weight", -1, num_rows);
  const Index cols = check.index("col", col, weight.size(0), "weight", -1, v.size(0));
  return aggregate(weight, rows, {v, cols, 1});
}

Tensor edge_table_dot(Tensor x, Tensor table, const Tensor& index, const Tensor& rel) {
  const Checks check("edge_table_dot", "x", x);
  x = check.features("x", x, {"N", "H", "D"});
  table = check.table("table", table, {"A", "L", x.size(1), x.size(2)}, "x");
  const Index rows = check.index("index", index, "E", nullptr, -1, x.size(0));
  return dot(x, rows, table_lookup(check, table, rel, index.size(0)));
}

Tensor edge_table_aggregate(Tensor weight, Tensor table, const Tensor& index, const Tensor& rel,
                            int64_t num_rows) {
  const Checks check("edge_table_aggregate", "weight", weight);
  weight = check.features("weight", weight, {"E", "H"});
  table = check.table("table", table, {"A", "L", weight.size(1), "D"}, "weight");
  check.count("num_rows", num_rows);
  const Index rows = check.index("index", index, weight.size(0), "weight", -1, num_rows);
  return aggregate(weight, rows, table_lookup(check, table, rel, index.size(0)));
}

// Two table dots and perhaps an edge_dot in one pass, for the legacy calls that sum them.
Tensor position_logits(Tensor q, Tensor k, Tensor table_q, Tensor table_k, const Tensor& index_q,
                       const Tensor& index_k, const Tensor& rel, bool content) {
  const Checks check("_position_logits", "q", q);
  q = check.features("q", q, {"N", "H", "D"});
  const int64_t heads = q.size(1), channels = q.size(2);
  k = check.features("k", k, {"M", heads, channels}, "q");
  table_q = check.table("table_q", table_q, {"A", "L", heads, channels}, "q");
  table_k = check.table("table_k", table_k, {table_q.size(0), "L", heads, channels}, "table_q");
  const int64_t rows = std::min(table_q.size(1), table_k.size(1));
  const bool mixed = table_q.scalar_type() != table_k.scalar_type();
  for (Tensor* const table : {&table_q, &table_k}) {
    if (table->size(1) > rows) *table = as_contiguous(torch::stable::narrow(*table, 1, 0, rows));
    if (mixed) *table = cast(*table, acc_type(q));
  }
  const Index keys = check.index("index_k", index_k, "E", nullptr, -1, k.size(0));
  const Index queries = check.index("index_q", index_q, index_k.size(0), "index_k", -1, q.size(0));
  const Lookup of_q = table_lookup(check, table_q, rel, index_k.size(0));
  const Tensor out = empty(q, {index_k.size(0), heads});
  on_target([&](auto target) {
    Kernels<target>::position_logits({q, queries.view, of_q},
                                     {k, keys.view, {table_k, of_q.ids, of_q.axes}}, content, out);
  });
  return out;
}

// The result stays in the accumulation type, as the table may be float32 beside half features.
Tensor edge_table_grad(Tensor weight, Tensor x, const Tensor& index, const Tensor& rel,
                       int64_t table_rows) {
  const Checks check("_edge_table_grad", "weight", weight);
  weight = check.features("weight", weight, {"E", "H"});
  x = check.features("x", x, {"N", weight.size(1), "D"}, "weight");
  const Index points = check.index("index", index, weight.size(0), "weight", -1, x.size(0));
  const Index bins = check.rel(rel, weight.size(0), "A", "weight", table_rows);
  const int64_t axes = rel.size(1);
  check_table_size(check, axes, table_rows);
  return on_target(
      [&](auto target) { return sum_by_table_row<target>(weight, x, points, bins, table_rows); });
}

const Operator kOperators[] = {
    {"edge_dot(Tensor q, Tensor k, Tensor row, Tensor col) -> Tensor", TORCH_BOX(&edge_dot)},
    {"edge_aggregate(Tensor weight, Tensor v, Tensor row, Tensor col, SymInt num_rows) -> Tensor",
     TORCH_BOX(&edge_aggregate)},
    {"edge_table_dot(Tensor x, Tensor table, Tensor index, Tensor rel) -> Tensor",
     TORCH_BOX(&edge_table_dot)},
    {"edge_table_aggregate(Tensor weight, Tensor table, Tensor index, Tensor rel, SymInt num_rows)"
     " -> Tensor",
     TORCH_BOX(&edge_table_aggregate)},
    {"_position_logits(Tensor q, Tensor k, Tensor table_q, Tensor table_k, Tensor index_q,"
     " Tensor index_k, Tensor rel, bool content) -> Tensor",
     TORCH_BOX(&position_logits)},
    {"_edge_table_grad(Tensor weight, Tensor x, Tensor index, Tensor rel, SymInt table_rows)"
     " -> Tensor",
     TORCH_BOX(&edge_table_grad)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::segment::edge
