#include <cub/block/block_radix_sort.cuh>

#include "attention/graph/cuda/segments.cuh"
#include "primitives/cuda/softmax.cuh"

namespace pointattn::attention::graph {
namespace {

// Stores a block's rows sorted by length, in runs that a warp can take at once. The runs are
// shuffled, so that no warp and no stretch of the list keeps getting the long ones. Rows of
// equal length stay as they are.
__device__ void store_by_length(Segment own, Segment* rows) {
  constexpr int kRun = 8, kRunBits = 5, kLengthBits = 8;
  static_assert(kRun << kRunBits == kThreads);
  using Sort = cub::BlockRadixSort<uint32_t, kThreads, 1>;
  __shared__ Sort::TempStorage scratch;
  __shared__ Segment unsorted[kThreads];
  unsorted[threadIdx.x] = own;
  if (!__syncthreads_or(own.count != __shfl_sync(kAllLanes, own.count, 0))) {
    rows[threadIdx.x] = own;
    return;
  }
  uint32_t key[] = {threadIdx.x << kLengthBits | min(own.count, (1 << kLengthBits) - 1)};
  Sort(scratch).Sort(key, 0, kLengthBits);
  const uint32_t run = (__brev(threadIdx.x / kRun) + blockIdx.x * 0x9e3779b1u) >> (32 - kRunBits);
  rows[run * kRun + threadIdx.x % kRun] = unsorted[key[0] >> kLengthBits];
}

// Thread: one row, and the pieces that begin in it. The warp helps with those of a long row.
__global__ void cut_rows_kernel(IndexView ptr, const int* order, Segment* rows, Segment* pieces,
                                int* spans) {
  const int64_t i = global_thread(), num_rows = ptr.size - 1, edges = ptr.limit - 1;
  int64_t begin = 0, end = 0;
  Segment own = {0, -1, 0};
  if (i < num_rows) {
    const int64_t row = order ? order[i] : i;
    begin = ptr[row], end = ptr[row + 1];
    const bool valid = 0 <= begin && begin <= end && end <= edges && (row > 0 || begin == 0) &&
                       (row < num_rows - 1 || end == edges);
    assert_valid_index(valid);
    if (!valid) begin = end = 0;
    const bool whole = end - begin <= kPiece;
    own = {begin, static_cast<int>(row), whole ? static_cast<int>(end - begin) : 0};
    if (const int64_t piece = ceil_div(begin, kPiece); whole && piece * kPiece < end) {
      pieces[piece] = {0, -1, 0};
      spans[piece] = 0;
    }
  }
  store_by_length(own, rows + i - threadIdx.x);

  const int lane = threadIdx.x % kWarp;
  for (unsigned left = __ballot_sync(kAllLanes, end - begin > kPiece); left; left &= left - 1) {
    const int owner = __ffs(left) - 1;
    const int row = __shfl_sync(kAllLanes, own.row, owner);
    const int64_t low = __shfl_sync(kAllLanes, begin, owner);
    const int64_t high = __shfl_sync(kAllLanes, end, owner);
    const int64_t first = ceil_div(low, kPiece), last = ceil_div(high, kPiece);
    for (int64_t piece = first + lane; piece < last; piece += kWarp) {
      const int64_t start = piece == first ? low : piece * kPiece;
      pieces[piece] = {start, row, static_cast<int>(min((piece + 1) * kPiece, high) - start)};
      spans[piece] = piece == first ? static_cast<int>(last - first) : 0;
    }
  }
}

template <typename T>
struct Merge {
  int width, channels;
  RowWriter<T> rows;
  const Acc<T>* pieces;
  Stats<Acc<T>>* row_stats;  // null for plain sums, which weigh every piece as one logit of zero
  const Stats<Acc<T>>* piece_stats;

  // Thread: one pack of columns (x) of every blockDim.y-th piece (y).
  __device__ void operator()(int64_t row, int64_t first, int span) const {
    using A = Acc<T>;
    constexpr int V = kSumWidth<T>;
    __shared__ Channels<A> means[kThreads];
    __shared__ Stats<A> stats[kThreads];
    const int heads = width / channels, thread = threadIdx.y * blockDim.x + threadIdx.x;
    for (int base = 0; base < width; base += blockDim.x * V) {
      const int column = min(base + static_cast<int>(threadIdx.x) * V, width - V);
      const int head = column / channels;
      Softmax<A> softmax;
#pragma unroll 4
      for (int64_t piece = first + threadIdx.y; piece < first + span; piece += blockDim.y) {
        const Stats<A> part = row_stats ? piece_stats[piece * heads + head] : Stats<A>{0, 1};
        softmax.add(part[0], load<V>(pieces + piece * width + column), part[1]);
      }
      __syncthreads();
      means[thread] = softmax.mean();
      stats[thread] = softmax.stats();
      __syncthreads();
      if (threadIdx.y > 0) continue;
      for (int other = thread + blockDim.x; other < kThreads; other += blockDim.x) {
        softmax.add(stats[other][0], means[other], stats[other][1]);
      }
      rows.write(row, column, row_stats ? softmax.mean() : softmax.total);
      if (row_stats && column % channels == 0) row_stats[row * heads + head] = softmax.stats();
    }
  }
};

// Block: every gridDim.x-th piece. Its threads look at one each, then merge the rows they found.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    merge_pieces_kernel(const Segment* pieces, const int* spans, int64_t count, Merge<T> merge) {
  __shared__ int found[kThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int64_t own = blockIdx.x + int64_t{thread} * gridDim.x;
  found[thread] = own < count ? spans[own] : 0;
  if (!__syncthreads_or(found[thread])) return;
  for (int64_t i = 0, piece = blockIdx.x; piece < count; ++i, piece += gridDim.x) {
    if (found[i] > 0) merge(pieces[piece].row, piece, found[i]);
  }
}

}  // namespace

Segments::Segments(const Launcher& launch, const Tensor& like, const IndexView& ptr,
                   const std::optional<Tensor>& order)
    : rows(ceil_div(ptr.size - 1, kThreads) * kThreads),
      pieces(ceil_div(ptr.limit - 1, kPiece)),
      edges(ptr.limit - 1),
      list(empty(like, {rows + pieces, sizeof(Segment)}, ScalarType::Byte)),
      spans(empty(like, {pieces}, ScalarType::Int)) {
  Segment* const all = output_data<Segment>(list);
  launch(cut_rows_kernel, ceil_div(rows, kThreads), kThreads, 0, ptr,
         order ? input_data<int>(*order) : nullptr, all, all + rows, output_data<int>(spans));
}

RowResult::RowResult(const Segments& segments, const std::optional<Tensor>& rows) : rows(rows) {
  if (rows) pieces = empty(*rows, {segments.pieces, rows->size(1), rows->size(2)}, acc_type(*rows));
}

void merge_pieces(const Launcher& launch, const Segments& segments, const RowResult& result,
                  const RowResult* stats) {
  if (!result.rows || segments.pieces < 2) return;
  dispatch_floating(*result.rows, [&]<typename T>() {
    using A = Acc<T>;
    const Merge<T> merge = {static_cast<int>(row_size(*result.rows)),
                            static_cast<int>(result.rows->size(2)),
                            RowWriter<T>(result),
                            input_data<A>(*result.pieces),
                            stats ? output_data<Stats<A>>(*stats->rows) : nullptr,
                            stats ? input_data<Stats<A>>(*stats->pieces) : nullptr};
    // An odd number, so that rows of equal length do not all begin in the same few blocks.
    const int64_t resident = 4 * launch.attribute(cudaDevAttrMultiProcessorCount) - 1;
    const int64_t blocks =
        std::max(std::min(resident, segments.pieces), ceil_div(segments.pieces, kThreads) | 1);
    const int lanes = lanes_for(merge.width / kSumWidth<T>);
    launch(merge_pieces_kernel<T>, blocks, dim3(lanes, kThreads / lanes), 0,
           input_data<Segment>(segments.list) + segments.rows, input_data<int>(segments.spans),
           segments.pieces, merge);
  });
}

}  // namespace pointattn::attention::graph
