// Params as CUDA kernels see them. What is absent is null.
#pragma once

#include "attention/params.h"
#include "primitives/cuda/softmax.cuh"

namespace pointattn::attention {

template <typename T>
struct View {
  using A = Acc<T>;

  struct Queries {
    Rows<T> q, dout, out, rest;
    Stats<A>* stats;
  } queries;

  struct Keys {
    Rows<T> k, v;
  } keys;

  Scalars<T> tables[kTables], bias;
  unsigned given;  // a bit per table
  int heads, channels, axes, rows, table_rows;
  A scale;

  explicit View(const Params& x)
      : queries{rows_of<T>(*x.queries.q), rows_or_none<T>(x.queries.dout),
                rows_of<T>(*x.queries.out), rows_or_none<T>(x.queries.rest),
                data_or_null<Stats<A>>(x.queries.stats)},
        keys{rows_of<T>(*x.keys.k), rows_of<T>(*x.keys.v)},
        bias(x.terms.bias),
        given(x.terms.given_tables()),
        heads(x.heads()),
        channels(x.channels()),
        axes(x.axes),
        rows(x.rows),
        table_rows(x.table_rows()),
        scale(static_cast<A>(x.scale)) {
    for (int t = 0; t < kTables; ++t) tables[t] = Scalars<T>(x.terms.tables[t]);
  }

  __host__ __device__ bool has_vector_tables() const { return given % (1 << kVectorTables); }
};

// Where the tables' gradients go.
template <typename T>
struct TableGrads {
  Scalars<T> tables[kTables];

  explicit TableGrads(const TermTensors& dterms) {
    for (int t = 0; t < kTables; ++t) tables[t] = Scalars<T>(dterms.tables[t]);
  }
};

}  // namespace pointattn::attention
