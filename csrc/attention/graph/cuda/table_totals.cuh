// The tables' gradients in global memory, and the fixed-point scale of each table row.
//
// Rows differ by many orders of magnitude, as a head may all but ignore far keys. So before the
// real sweep, a probe sweeps a random 32nd of the graph and sums the sizes of each row's terms. A
// row's scale then makes its mean term `mean_units` large. The probe's terms are among the row's
// own, so rounding stays small beside the row's summed magnitudes whatever the other terms are. A
// row that the probe has not met gets the finest scale, at which no term fits in a cell.
#pragma once

#include "attention/graph/kernels.h"
#include "primitives/cuda/totals.cuh"

namespace pointattn::attention::graph {

// Units for each 1 of a term, by table. Any number serves, so bfloat16 holds it exactly.
using RowScales = Pack<BFloat16, kTables>;

template <typename A>
struct TableTotals {
  // What the probe notes of a row and head: the summed sizes for the three vector tables and their
  // count, then the same for table_bias. Blocks take turns among the copies, so fewer atomics
  // queue.
  static constexpr int kNotes = 8, kCount = kVectorTables, kBiasNotes = 4, kCopies = 8;

  int rows, heads, channels;
  int position[kTables];  // among the wanted vector tables; negative for an unwanted table
  int vectors;            // how many vector tables are wanted
  Totals<A> sums;         // the gradients as (rows, heads, width), then the probe's notes
  RowScales* scales;      // (heads, rows)

  // The vectors side by side, and a pack that begins with the bias.
  POINTATTN_HOST_DEVICE int width() const { return vectors * channels + kChannelPack; }

  POINTATTN_HOST_DEVICE int64_t gradient(int row, int head, int table) const {
    const int column = (table == kTableBias ? vectors : position[table]) * channels;
    return (int64_t{row} * heads + head) * width() + column;
  }

  POINTATTN_HOST_DEVICE int64_t notes(int row, int head, int copy) const {
    return gradient(rows, 0, kTableBias) - vectors * channels +
           ((int64_t{copy} * rows + row) * heads + head) * kNotes;
  }
};

// Zeros, for no rows if no table wants a gradient.
template <typename A>
TableTotals<A> new_table_totals(const Launcher& launch, Arena& arena, const GraphParams& params,
                                bool is_exact) {
  const int rows = params.dterms.has_tables() ? params.table_rows() : 0;
  int position[kTables], vectors = 0;
  for (int t = 0; t < kTables; ++t) {
    position[t] = !params.dterms.tables[t] ? -1 : t == kTableBias ? 0 : vectors++;
  }
  const int64_t lines = int64_t{rows} * params.heads();
  const int64_t per_line = int64_t{vectors} * params.channels() + kChannelPack +
                           TableTotals<A>::kCopies * TableTotals<A>::kNotes;
  return {rows,
          params.heads(),
          params.channels(),
          {position[0], position[1], position[2], position[3]},
          vectors,
          Totals<A>(launch, arena, lines * per_line, is_exact),
          arena.allocate<RowScales>(lines)};
}

// Sets the scales from the probe's notes.
template <typename A>
void choose_scales(const Launcher& launch, const TableTotals<A>& totals, A mean_units);

template <typename T>
void store_table_grads(const Launcher& launch, const TableTotals<Acc<T>>& totals,
                       const TermTensors& dterms);

}  // namespace pointattn::attention::graph
