// A thread lists the pairs of one tap among a run of positions, and multiplies just those.
#include "conv/sparse/kernels.h"

#include <atomic>

#include "block/dense/steps.h"
#include "core/parallel.h"
#include "primitives/cpu/simd.h"

namespace pointattn::conv::sparse {
namespace {

// A block of a product is so many rows of two registers, which leaves room for the operands.
constexpr int kRows = kTarget == Target::avx512 ? 12 : 6;
template <typename A>
constexpr int kColumns = 2 * kLanes<A>;

constexpr int kRun = 240;  // positions, or pairs

// sums(r)[c] += the sum over k of left(r, k) * right[k * stride + c], for one block.
template <typename A, typename Left, typename Sums>
POINTATTN_INLINE void multiply(int64_t depth, Left left, const A* right, int64_t stride,
                               Sums sums) {
  constexpr int N = kLanes<A>;
  Vector<A, N> block[kRows][2] = {};
  for (int64_t k = 0; k < depth; ++k, right += stride) {
    const auto low = load<N>(right), high = load<N>(right + N);
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      const A factor = left(r, k);
      block[r][0] += factor * low;
      block[r][1] += factor * high;
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r) {
    add_to<N>(sums(r), block[r][0]);
    add_to<N>(sums(r) + N, block[r][1]);
  }
}

// Calls work(next) on each thread. next() hands out the numbers from 0 on.
template <typename F>
void share_tasks(int64_t threads, F work) {
  std::atomic<int64_t> counter = 0;
  parallel_parts(threads, threads,
                 [&](int64_t, int64_t, int64_t) { work([&] { return counter++; }); });
}

// Returns x with each leader's copies added to it.
template <typename A>
Tensor with_copies_added(const Tensor& x, const Repeats& repeats) {
  const Tensor merged = empty(x, x.sizes());
  const Rows<A> rows = rows_of<A>(x);
  const int64_t width = x.size(1);
  A* const sums = output_data<A>(merged);
  parallel_for(repeats.size, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      std::copy_n(rows[i], width, sums + i * width);
      for (int p = std::max(repeats.spans[2 * i], 0); p < repeats.spans[2 * i + 1]; ++p) {
        for (int64_t c = 0; c < width; ++c) sums[i * width + c] += rows[repeats.order[p]][c];
      }
    }
  });
  return merged;
}

// The weight by tap, block of columns, input channel and column.
template <typename A>
Tensor packed_weight(const Gather& gather) {
  const Tensor weight = cast(gather.weight, acc_type(gather.x));
  const int depth = gather.in_channels(), width = gather.out_channels();
  const int64_t blocks = ceil_div(width, kColumns<A>);
  const Tensor packed = empty(weight, {gather.table.taps * blocks, depth, kColumns<A>});
  const WeightLayout layout(gather);
  const A* const source = input_data<A>(weight);
  parallel_for(packed.size(0), depth * kColumns<A>, [&](int64_t begin, int64_t end) {
    A* target = output_data<A>(packed) + begin * depth * kColumns<A>;
    for (int64_t i = begin; i < end; ++i) {
      const int tap = i / blocks, first = i % blocks * kColumns<A>;
      for (int in = 0; in < depth; ++in) {
        for (int out = first; out < first + kColumns<A>; ++out) {
          *target++ = out < width ? source[layout.at(tap, out, in)] : 0;
        }
      }
    }
  });
  return packed;
}

// One thread's sums for a run of positions. A last row takes the products that fill up a block.
template <typename A>
class RunSums {
 public:
  RunSums(int64_t depth, int64_t width)
      : depth_(depth),
        stride_(ceil_div(width, kColumns<A>) * kColumns<A>),
        sums_((kRun + 1) * stride_) {}

  A* operator[](int position) { return sums_.data() + position * stride_; }

  POINTATTN_INLINE void list(const A* source, int position) {
    prefetch(source, depth_);
    sources_[count_] = source;
    targets_[count_++] = (*this)[position];
  }

  // Adds the listed rows times a tap's packed weight, and empties the list.
  void add_products(const A* weight) {
    while (count_ % kRows) list(sources_[0], kRun);
    for (int64_t c = 0; c < stride_; c += kColumns<A>) {
      for (int i = 0; i < count_; i += kRows) {
        multiply(
            depth_, [&](int r, int64_t k) POINTATTN_INLINE_LAMBDA { return sources_[i + r][k]; },
            weight + c * depth_, kColumns<A>,
            [&](int r) POINTATTN_INLINE_LAMBDA { return targets_[i + r] + c; });
      }
    }
    count_ = 0;
  }

 private:
  const int64_t depth_, stride_;
  Buffer<A> sums_;
  const A* sources_[kRun];
  A* targets_[kRun];
  int count_ = 0;
};

template <typename T>
void gather_rows(const Gather& gather) {
  using A = Acc<T>;
  const Table& table = gather.table;
  const int64_t depth = gather.in_channels(), width = gather.out_channels();
  const Tensor x = with_contiguous_rows(cast(gather.x, acc_type(gather.x)));
  const Tensor merged = gather.of_x.any() ? with_copies_added<A>(x, gather.of_x) : x;
  const Tensor weight = packed_weight<A>(gather);
  const Rows<A> own_rows = rows_of<A>(x), merged_rows = rows_of<A>(merged);
  const Rows<A> of_tap{input_data<A>(weight), weight.numel() / table.taps};
  const Scalars<T> bias(gather.bias);
  std::vector<A> start(width);
  for (int64_t c = 0; c < width && bias; ++c) start[c] = bias[c];
  T* const out = output_data<T>(gather.out);
  const bool skips_copies = gather.of_out.any();

  share_tasks(count_parts(table.size * (depth + 1) * width), [&](auto next) {
    RunSums<A> sums(depth, width);
    for (int64_t first; (first = next() * kRun) < table.size;) {
      const int count = std::min<int64_t>(kRun, table.size - first);
      const int* const rows = table.order + first;
      for (int p = 0; p < count; ++p) std::ranges::copy(start, sums[p]);
      for (int tap = 0; tap < table.taps; ++tap) {
        const int* const neighbors = table.neighbors + int64_t{tap} * table.size + first;
        const bool is_centre = tap == gather.centre;
        for (int p = 0; p < count; ++p) {
          if (neighbors[p] < 0) continue;
          if (skips_copies && !is_centre && gather.of_out.is_copy(rows[p])) continue;
          sums.list((is_centre ? own_rows : merged_rows)[neighbors[p]], p);
        }
        sums.add_products(of_tap[tap]);
      }
      for (int p = 0; p < count; ++p) {
        for_vectors<T>(0, width, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
          store<N>(out + rows[p] * width + c, load<N>(sums[p] + c));
        });
      }
    }
  });
}

// Up to kRun rows of features, widened, and padded to whole blocks.
template <typename T>
class Panel {
 public:
  Panel(const Tensor& features, int64_t multiple)
      : rows_(rows_of<T>(features)),
        width_(features.size(1)),
        padded(ceil_div(width_, multiple) * multiple),
        stride(ceil_div(padded, 32) * 32 + 16),  // spreads a column over the cache's sets
        values(kRun * stride) {}

  void fill(const int* listed, int count) {
    for (int i = 0; i < count; ++i) {
      if (i + kPrefetchDistance < count) prefetch(rows_[listed[i + kPrefetchDistance]], width_);
      for_vectors<T>(0, width_, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
        store<N>(values.data() + i * stride + c, load<N>(rows_[listed[i]] + c));
      });
    }
  }

 private:
  const Rows<T> rows_;
  const int64_t width_;

 public:
  const int64_t padded, stride;
  Buffer<Acc<T>> values;
};

// A task is one tap over a part of the positions. The parts are added in order afterwards.
template <typename T>
void sum_outer_products(const Table& table, const Tensor& grad, const Tensor& x,
                        const Tensor& out) {
  using A = Acc<T>;
  const int64_t height = grad.size(1), width = x.size(1);
  const int64_t threads = count_parts(table.size * height * width);
  const int64_t parts = threads > 1 ? ceil_div(4 * threads, table.taps) : 1;
  const int64_t stride = ceil_div(width, kColumns<A>) * kColumns<A>;
  const int64_t area = ceil_div(height, kRows) * kRows * stride;
  const Tensor scratch = empty(x, {table.taps, parts, area}, acc_type(x));
  A* const sums = output_data<A>(scratch);

  share_tasks(threads, [&](auto next) {
    Panel<T> left(grad, kRows), right(x, kColumns<A>);
    int targets[kRun], sources[kRun];
    for (int64_t task; (task = next()) < table.taps * parts;) {
      A* const sum = sums + task * area;
      std::fill_n(sum, area, A{0});
      const int* const neighbors = table.neighbors + task / parts * table.size;
      const int64_t end = table.size * (task % parts + 1) / parts;
      for (int64_t p = table.size * (task % parts) / parts; p < end;) {
        int count = 0;
        for (; p < end && count < kRun; ++p) {
          targets[count] = table.order[p];
          count += (sources[count] = neighbors[p]) >= 0;
        }
        left.fill(targets, count);
        right.fill(sources, count);
        for (int64_t c = 0; c < stride; c += kColumns<A>) {
          for (int64_t o = 0; o < left.padded; o += kRows) {
            const A* const column = left.values.data() + o;
            multiply(
                count,
                [&](int r, int64_t k)
                    POINTATTN_INLINE_LAMBDA { return column[k * left.stride + r]; },
                right.values.data() + c, right.stride,
                [&](int r) POINTATTN_INLINE_LAMBDA { return sum + (o + r) * stride + c; });
          }
        }
      }
    }
  });

  const Scalars<T> result(out);
  parallel_for(height * table.taps, parts * width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const A* const row = sums + i % table.taps * parts * area + i / table.taps * stride;
      for (int64_t c = 0; c < width; ++c) {
        A total = 0;
        for (int64_t part = 0; part < parts; ++part) total += row[part * area + c];
        result.set(i * width + c, total);
      }
    }
  });
}

}  // namespace

template <Target target>
void Kernels<target>::gather(const Gather& gather) {
  dispatch_floating(gather.x, [&]<typename T>() { gather_rows<T>(gather); });
}

template <Target target>
void Kernels<target>::weight_grad(const Table& table, const Tensor& grad, const Tensor& x,
                                  const Tensor& out, const std::optional<Tensor>& dbias) {
  dispatch_floating(x, [&]<typename T>() { sum_outer_products<T>(table, grad, x, out); });
  if (dbias) block::dense::sum_columns(grad, *dbias);
}

template struct Kernels<kTarget>;

}  // namespace pointattn::conv::sparse
