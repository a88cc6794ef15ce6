// A graph as a list of short stretches of edges, so that no row is left to a single warp.
//
// The list has two parts. First come the rows, ordered so that neighbours in the list are about
// equally long, and padded. A row of more than kPiece edges is empty there, and is cut at the
// multiples of kPiece instead: in the second part, segment p is the piece that holds edge
// p * kPiece, if that edge is in such a row. Results of pieces go to a scratch buffer, and
// merge_pieces completes their rows.
#pragma once

#include "attention/graph/kernels.h"
#include "primitives/cuda/pack.cuh"

namespace pointattn::attention::graph {

struct alignas(16) Segment {
  int64_t begin;
  int row;  // -1 in padding and in unused pieces
  int count;
};

struct Segments {
  const int64_t rows, pieces;  // the sizes of the two parts
  const int64_t edges;
  const Tensor list;   // rows + pieces of Segment
  const Tensor spans;  // int32 per piece: its row's number of pieces if it is the first, else 0

  // Checks `ptr`. The rows are listed in their own order, or in an int32 `order`.
  Segments(const Launcher& launch, const Tensor& like, const IndexView& ptr,
           const std::optional<Tensor>& order = std::nullopt);
};

// A contiguous (N, H, C) result, and the scratch for its pieces. Both are absent if it is unwanted.
struct RowResult {
  std::optional<Tensor> rows, pieces;
  std::optional<Tensor> rest;  // what rounding the rows to a half type takes from them

  RowResult(const Segments& segments, const std::optional<Tensor>& rows);
};

template <typename T>
class RowWriter {
 public:
  explicit RowWriter(const RowResult& result) {
    if (!result.rows) return;
    rows_ = output_data<T>(*result.rows);
    pieces_ = output_data<Acc<T>>(*result.pieces);
    if (result.rest) rest_ = output_data<T>(*result.rest);
    width_ = static_cast<uint32_t>(row_size(*result.rows));
  }

  // `target` is a row, or the complement of a piece's number.
  template <int V>
  __device__ __forceinline__ void write(int target, uint32_t offset,
                                        const Pack<Acc<T>, V>& values) const {
    if (!rows_) return;
    if (target >= 0) {
      const uint64_t position = add_product(offset, target, width_);
      store(rows_ + position, values);
      if (kHasRest<T> && rest_) {
        store(rest_ + position, values + widen(convert<T>(values)) * Acc<T>{-1});
      }
    } else {
      store(pieces_ + add_product(offset, ~target, width_), values);
    }
  }

 private:
  T *rows_ = nullptr, *rest_ = nullptr;
  Acc<T>* pieces_ = nullptr;
  uint32_t width_ = 0;
};

// Gives each long row the sum of its pieces, or with `stats` their softmax-weighted mean.
void merge_pieces(const Launcher& launch, const Segments& segments, const RowResult& result,
                  const RowResult* stats = nullptr);

}  // namespace pointattn::attention::graph
