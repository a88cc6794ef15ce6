#include "segment/pool/kernels.h"

#include "primitives/cpu/device.h"
#include "primitives/cpu/listed.h"
#include "primitives/cpu/scatter.h"
#include "segment/pool/generic.h"

namespace pointattn::segment::pool {
namespace {

// Sums weight(e) * rows[e] over runs of edges.
template <typename T>
class RowSum {
 public:
  using A = Acc<T>;

  explicit RowSum(const Listed<T>& rows) : rows_(rows), piece_(rows.width), total_(rows.width) {}

  // Returns the number of terms.
  template <typename Weight>
  POINTATTN_INLINE int64_t compute(int64_t begin, int64_t end, Weight weight) {
    int64_t count = add_up(begin, std::min(begin + kPoolPiece, end), weight, total_.data());
    for (int64_t first = begin + kPoolPiece; first < end; first += kPoolPiece) {
      count += add_up(first, std::min(first + kPoolPiece, end), weight, piece_.data());
      for (int64_t c = 0; c < rows_.width; ++c) total_[c] += piece_[c];
    }
    return count;
  }

  POINTATTN_INLINE void write(T* out, A divisor) const {
    for_vectors<T>(0, rows_.width, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
      const auto sum = load<N>(total_.data() + c);
      store<N>(out + c, divisor == 1 ? sum : sum / divisor);
    });
  }

 private:
  template <typename Weight>
  POINTATTN_INLINE int64_t add_up(int64_t begin, int64_t end, Weight weight, A* sum) const {
    std::fill_n(sum, rows_.width, A{0});
    int64_t count = 0;
    for (int64_t e = begin; e < end; ++e) {
      const T* const row = rows_[e];
      if (!row) continue;
      const A factor = weight(e);
      for_vectors<T>(0, rows_.width, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
        add_to<N>(sum + c, factor * load<N>(row + c));
      });
      ++count;
    }
    return count;
  }

  Listed<T> rows_;
  Buffer<A> piece_, total_;
};

// The first of equal extremes wins, and NaN wins over all numbers.
template <typename T, bool kIsMin>
class RowExtreme {
 public:
  explicit RowExtreme(const Listed<T>& rows)
      : rows_(rows), best_(rows.width), source_(rows.width) {}

  POINTATTN_INLINE void write(int64_t begin, int64_t end, T* out, int* trace) {
    const int64_t width = rows_.width;
    Acc<T>* const best = best_.data();
    Key* const source = source_.data();
    while (begin < end && !rows_[begin]) ++begin;
    if (begin == end) {
      std::fill_n(out, width, T(0));
      std::fill_n(trace, width, static_cast<int>(rows_.index.limit));
      return;
    }
    std::fill_n(best, width, (kIsMin ? 1 : -1) * std::numeric_limits<Acc<T>>::infinity());
    std::fill_n(source, width, static_cast<Key>(rows_.index[begin]));
    for (int64_t e = begin; e < end; ++e) {
      const T* const row = rows_[e];
      if (!row) continue;
      const Key key = static_cast<Key>(rows_.index[e]);
      for_vectors<T>(0, width, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
        using Keys = Vector<Key, N>;
        const auto value = load<N>(row + c), old = load<N>(best + c);
        const auto low = kIsMin ? old : value, high = kIsMin ? value : old;
        const Keys held = load_bits<Keys>(source + c), beaten = low <= high ? held : key + Keys{};
        const Keys keys = old == old ? beaten : held;
        std::memcpy(source + c, &keys, sizeof(keys));
        store<N>(best + c, old == old ? (low <= high ? old : value) : old);
      });
    }
    for_vectors<T>(0, width, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
      store<N>(out + c, load<N>(best + c));
    });
    std::copy_n(source, width, trace);
  }

 private:
  using Key = LaneInteger<T>;

  Listed<T> rows_;
  Buffer<Acc<T>> best_;
  Buffer<Key> source_;
};

}  // namespace

template <Target target>
void Kernels<target>::group(const Tensor& x, const IndexView& index, const Tensor& out) {
  dispatch_floating(x, [&]<typename T>() {
    const Listed<T> rows(x, index);
    T* const copies = output_data<T>(out);
    parallel_for(index.size, rows.width, [=](int64_t begin, int64_t end) {
      for (int64_t e = begin; e < end; ++e) {
        if (const T* const row = rows[e]) {
          std::copy_n(row, rows.width, copies + e * rows.width);
        } else {
          std::fill_n(copies + e * rows.width, rows.width, T(0));
        }
      }
    });
  });
}

// Threads take equal shares of the rows and edges together.
template <Target target>
void Kernels<target>::group_backward(const Tensor& grad, const IndexView& index,
                                     const Tensor& out) {
  dispatch_floating(grad, [&]<typename T>() {
    const int64_t width = row_size(grad);
    const Rows<T> g = rows_of<T>(grad);
    const auto look_ahead = [=](int64_t e, int64_t)
                                POINTATTN_INLINE_LAMBDA { prefetch(g[e], width); };
    const auto add = [=](int64_t e, int64_t, Acc<T>* sum) POINTATTN_INLINE_LAMBDA {
      for_vectors<T>(0, width, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
        add_to<N>(sum + c, load<N>(g[e] + c));
      });
    };
    scatter_sum<Acc<T>>(index, out, look_ahead, add);
  });
}

template <Target target>
void Kernels<target>::pool(const Tensor& x, const IndexView& ptr, const IndexView& index,
                           Reduction reduction, const Tensor& out, const Tensor& trace) {
  dispatch_floating(x, [&]<typename T>() {
    const Listed<T> rows(x, index);
    const int64_t num_rows = ptr.size - 1, width = rows.width;
    T* const pooled = output_data<T>(out);
    void* const traced = trace.mutable_data_ptr();
    const auto row_at = [&](int64_t work) {
      return first_where(0, num_rows, [&](int64_t row) { return ptr[row] + row >= work; });
    };
    parallel_for(num_rows + index.size, width, [&](int64_t begin, int64_t end) {
      const int64_t first = row_at(begin), last = row_at(end);
      const auto write_all = [&](auto best) {
        for (int64_t i = first; i < last; ++i) {
          best.write(ptr[i], ptr[i + 1], pooled + i * width, static_cast<int*>(traced) + i * width);
        }
      };
      if (reduction == Reduction::max) return write_all(RowExtreme<T, false>(rows));
      if (reduction == Reduction::min) return write_all(RowExtreme<T, true>(rows));
      RowSum<T> sum(rows);
      for (int64_t i = first; i < last; ++i) {
        const int64_t count = sum.compute(ptr[i], ptr[i + 1], [](int64_t) { return 1; });
        sum.write(pooled + i * width, reduction == Reduction::mean && count > 0 ? count : 1);
        static_cast<int64_t*>(traced)[i] = count;
      }
    });
  });
}

template <Target target>
void Kernels<target>::interpolate(const Tensor& x, const IndexView& index, const Tensor& distance,
                                  const Tensor& out, const Tensor& weight) {
  dispatch_floating(x, [&]<typename T>() {
    using A = Acc<T>;
    const Listed<T> rows(x, index);
    const int64_t k = distance.size(1);
    const A* const distances = input_data<A>(distance);
    A* const weights = output_data<A>(weight);
    T* const mixed = output_data<T>(out);
    parallel_for(distance.size(0), (k + 1) * rows.width, [=](int64_t begin, int64_t end) {
      RowSum<T> sum(rows);
      for (int64_t i = begin; i < end; ++i) {
        A total = 0;
        for (int64_t e = i * k; e < (i + 1) * k; ++e) {
          total += weights[e] = closeness(index[e], distances[e]);
        }
        for (int64_t e = i * k; e < (i + 1) * k; ++e) weights[e] /= total == 0 ? 1 : total;
        sum.compute(i * k, (i + 1) * k, [=](int64_t e) { return weights[e]; });
        sum.write(mixed + i * rows.width, 1);
      }
    });
  });
}

template struct Kernels<kTarget>;

}  // namespace pointattn::segment::pool
