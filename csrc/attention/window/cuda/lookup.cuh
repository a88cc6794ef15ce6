// A pass of window_attention in float32 for the common sizes, in the layout of sweep.cuh.
// Block:  one head, whose tables are in shared memory. Reading them bounds its speed.
// Warp group: a part. It claims tiles of 32 own positions; its table gradients are in bins.cuh.
// Team:   one own position. It takes the others one by one, and each of its lanes locates one.
// Thread: four channels. It keeps the last table rows of each axis, since points that follow each
//         other in a scan often share a coordinate.
#pragma once

#include "attention/window/cuda/bins.cuh"

namespace pointattn::attention::window {

constexpr int kLookupRows = 255, kMostLookupThreads = 512;

template <typename Traits, Pass pass>
class LookupSweep {
  using Vector = Channels<float>;
  static constexpr int kLanes = Traits::kChannels / kChannelPack, kBatch = 4;
  static constexpr bool kOwnsKeys = pass == Pass::keys;

  // A narrow row is there twice, so that the eight lanes that read at once use all banks.
  static constexpr int kSlots = kLanes > 8 ? kLanes : 8;
  static constexpr int kRowBytes = kVectorTables * kSlots * sizeof(Vector);

 public:
  static constexpr int kWarpGroupThreads = kWarpGroupPoints * kLanes;

  // Floats of shared memory: the bias, and the vector tables as [axis][row][table][slot].
  __host__ __device__ static int table_size(const WindowView<float>& view) {
    return bias_size(view) +
           view.has_vector_tables() * view.table_rows * kVectorTables * kSlots * kChannelPack;
  }

  __device__ LookupSweep(const WindowView<float>& view, float* shared)
      : view_(view),
        lane_(threadIdx.x % kLanes),
        head_(blockIdx.x % view.heads),
        part_((threadIdx.x / kWarpGroupThreads * gridDim.x + blockIdx.x) / view.heads),
        is_active_(Traits::kIsFixed || lane_ * kChannelPack < view.channels),
        offset_(head_ * view.channels + (is_active_ ? lane_ * kChannelPack : 0)),
        bias_(shared),
        tables_(reinterpret_cast<Vector*>(shared + bias_size(view)) + threadIdx.x % kSlots),
        xs_(kOwnsKeys ? view.queries.q : view.keys.k, offset_),
        ys_(kOwnsKeys ? view.queries.dout : view.keys.v, offset_),
        summaries_(view.summaries_of(head_)),
        bins_(view,
              shared + table_size(view) +
                  threadIdx.x / kWarpGroupThreads * Bins<Traits, pass>::size(view),
              head_, part_) {
    for (int a = 0; a < kTunedAxes; ++a) {
      lines_[a] = pinned(__cvta_generic_to_shared(tables_) + a * view.rows * kRowBytes);
    }
  }

  __device__ __forceinline__ void run() {
    stage_tables();
    if (part_ >= view_.parts) return;
    if (has_sums()) bins_.clear();

    // Without table gradients, each warp goes its own way, and its tiles are shorter.
    const unsigned gangs = has_sums() ? 1 : kLanes, length = kWarpGroupPoints / gangs;
    const unsigned thread = threadIdx.x % (length * kLanes), team = thread / kLanes;
    const unsigned tiles = (view_.own(pass).count - 1) / length + 1, dealt = view_.parts * gangs;
    unsigned tile = part_ * gangs + threadIdx.x % kWarpGroupThreads / (length * kLanes);
    unsigned next_tile = tile + dealt;
    own_ = locate(tile * length + team);
    while (tile < tiles) {
      unsigned claimed = thread == 0 ? view_.template claim<pass>(head_, next_tile, dealt) : 0;
      const unsigned position = tile * length + team;
      const Member next = locate(min(next_tile, tiles) * length + team);
      site_ = view_.own(pass).sites[own_.end > 0 ? position : 0];
      located_ = view_.others(pass).sites[other(lane_ % kBatch)];
      x_ = kOwnsKeys ? read(view_.keys.k) : scaled(read(view_.queries.q));
      if constexpr (pass == Pass::forward) {
        attend(next);
      } else {
        y_ = read(kOwnsKeys ? view_.keys.v : view_.queries.dout);
        pull_back(position, next);
      }
      claimed =
          has_sums() ? bins_.add_to_sums(x_, y_, claimed) : __shfl_sync(kAllLanes, claimed, 0);
      tile = std::exchange(next_tile, claimed);
      own_ = next;
    }
  }

 private:
  struct Other {
    Vector x, y;  // k and v, or q and dout
    uint32_t rows;
    Summary<float> summary;  // in the keys' pass
  };

  struct Pair {
    float logit, weight_grad;
    Vector summand, dout;  // this thread's channels of what goes into out, dq or dk, and into dv
  };

  __device__ __forceinline__ Member locate(unsigned position) const {
    const Positions& own = view_.own(pass);
    const Member member = position < own.count ? own.members[position] : Member{};
    return member.is_left() ? Member{} : member;
  }

  // Of the table, on this lane's axis.
  __device__ __forceinline__ int own_row(const Other& other) const {
    return __byte_perm(other.rows, 0, selector_);
  }

  __host__ __device__ static int bias_size(const WindowView<float>& view) {
    return (view.table_rows + 31) & -32;
  }

  __device__ __forceinline__ bool has_sums() const {
    return pass != Pass::forward && view_.sums.size > 0;
  }

  __device__ __forceinline__ Vector read(Rows<float> rows) const {
    const float* const source = rows.data + add_product(offset_, own_.point, rows.stride);
    return is_active_ && own_.end > 0 ? load<kChannelPack, Reuse::once>(source) : Vector{};
  }

  // Rounded here, and never fused with a later sum.
  __device__ __forceinline__ Vector scaled(Vector q) const {
    for (float& channel : q.values) channel = __fmul_rn(channel, view_.scale);
    return q;
  }

  __device__ __forceinline__ void write(float* rows, const Vector& x, bool adds) const {
    if (!is_active_ || own_.end == 0) return;
    auto* const target = reinterpret_cast<Vector*>(
        rows + add_product(offset_, own_.point, view_.result_heads * view_.channels));
    store(target->values, adds ? *target + x : x);
  }

  __device__ __forceinline__ void stage_tables() const {
    for (int slot = threadIdx.x; slot < view_.table_rows && view_.tables[kTableBias];
         slot += blockDim.x) {
      bias_[slot] = view_.tables[kTableBias][view_.row_of(slot, head_)];
    }
    const int slots = view_.has_vector_tables() ? view_.table_rows : 0;
    for (int slot = threadIdx.x / kSlots; slot < slots; slot += blockDim.x / kSlots) {
#pragma unroll
      for (int t = 0; t < kVectorTables; ++t) {
        const float* const row = static_cast<const float*>(view_.tables[t].data) +
                                 view_.row_of(slot, 0) * view_.channels + offset_;
        tables_[(slot * kVectorTables + t) * kSlots] =
            view_.tables[t] && is_active_ ? load<kChannelPack>(row) : Vector{};
      }
    }
    __syncthreads();
  }

  // A byte for each axis. An absent one reads as row 0.
  __device__ __forceinline__ uint32_t rows_of(const Site& other) const {
    uint32_t rows = 0;
#pragma unroll
    for (int a = 0; a < kTunedAxes; ++a) {
      const int apart = (site_.offsets[a] - other.offsets[a]) * (kOwnsKeys ? -1 : 1);
      const int row = __viaddmin_s32_relu(apart, (view_.rows - 1) >> 1, view_.rows - 1);
      if (a < Traits::axes(view_)) rows += row << 8 * a;
    }
    return rows;
  }

  // All passes find the very same logit.
  __device__ __forceinline__ Pair complete(const Other& other) {
    const auto& [x, y, rows, summary] = other;
    const uint32_t changed = rows ^ std::exchange(held_rows_, rows);
#pragma unroll
    for (int a = 0; a < kTunedAxes; ++a) {
      const uint32_t row = lines_[a] + __byte_perm(rows, 0, 0x4440 + a) * kRowBytes;
      const bool reads = (Traits::kIsFixed || (a < view_.axes && view_.has_vector_tables())) &&
                         changed & 0xff << 8 * a;
#pragma unroll
      for (int t = 0; t < kVectorTables; ++t) {
        if (reads) {
          held_[t][a] = static_cast<const Vector*>(__cvta_shared_to_generic(row))[t * kSlots];
        }
      }
    }
    const auto sum = [&](Table t) { return held_[t][0] + held_[t][1] + held_[t][2]; };
    const Vector q = kOwnsKeys ? scaled(x) : x_, k = kOwnsKeys ? x_ : x;
    const Vector dout = kOwnsKeys ? y : y_, v = kOwnsKeys ? y_ : y;
    const Vector key = k + sum(kTableQ), value = v + sum(kTableV), of_key = sum(kTableK);

    Pair pair;
    Pack<float, 2> shares{add_dot(0.f, k, of_key) + add_dot(0.f, q, key),
                          add_dot(0.f, dout, value)};
    if (Traits::has(view_, kTableBias) && lane_ < view_.axes) {
      shares[0] += bias_[lane_ * view_.rows + own_row(other)];
    }
    pair.logit = reduce_lanes(shares[0], 1, kLanes, Plus{});
    if (pass != Pass::forward) pair.weight_grad = reduce_lanes(shares[1], 1, kLanes, Plus{});
    pair.summand = kOwnsKeys ? q + of_key : pass == Pass::forward ? value : key;
    pair.dout = dout;
    return pair;
  }

  // The position of the j-th other. A team that is done repeats its last.
  __device__ __forceinline__ unsigned other(unsigned j) const {
    return min(own_.begin + j, unsigned(max(own_.end, 1) - 1));
  }

  // The j-th other, which lane j % 4 of the team has located.
  __device__ __forceinline__ Other fetch(int point, uint32_t rows, unsigned j, int source) const {
    point = __shfl_sync(kAllLanes, point, source, kBatch);
    Other result{xs_[point], ys_[point], __shfl_sync(kAllLanes, rows, source, kBatch)};
    if (kOwnsKeys) {
      result.summary = same_bits<Summary<float>>(load<4>(&summaries_[other(j)].highest));
    }
    return result;
  }

  // Calls take(other, whether it counts) for the others from `first` up to `last`. The teams of a
  // warp stay in step, and the next other is on its way meanwhile.
  template <typename Take>
  __device__ __forceinline__ void for_others(unsigned first, unsigned last, Take take) {
    const unsigned size = own_.end - own_.begin;
    if (first > 0) located_ = view_.others(pass).sites[other(first + lane_ % kBatch)];
    uint32_t rows = rows_of(located_);
    int point = located_.point;
    Other others[2] = {fetch(point, rows, first, 0)};
    // A fold, as the compiler would roll a loop up again, and copy `others` in each step.
    const auto step = [&]<int u>(unsigned batch) {
      if (u + 1 == kBatch) rows = rows_of(located_), point = located_.point;
      others[(u + 1) % 2] = fetch(point, rows, batch + u + 1, (u + 1) % kBatch);
      take(others[u % 2], batch + u < size);
      return batch + u + 1 < last;
    };
    const auto take_batch = [&]<int... u>(unsigned batch, std::integer_sequence<int, u...>) {
      located_ = view_.others(pass).sites[other(batch + kBatch + lane_ % kBatch)];
      return (step.template operator()<u>(batch) && ...);
    };
#pragma unroll 1
    for (unsigned batch = first; take_batch(batch, std::make_integer_sequence<int, kBatch>{});) {
      batch += kBatch;
    }
  }

  // Calls f(first, last) for each piece of the warp's longest window. `next` has arrived by now.
  template <typename F>
  __device__ __forceinline__ void for_pieces(const Member& next, F f) const {
    const unsigned longest = __reduce_max_sync(kAllLanes, unsigned(own_.end - own_.begin));
    if (lane_ % 4 == 0) view_.template prefetch<pass>(next.point, offset_);
#pragma unroll 1
    for (unsigned first = 0; first < longest; first += kPiece) {
      f(first, min(first + kPiece, longest));
    }
  }

  __device__ __forceinline__ void attend(const Member& next) {
    Softmax<float> whole;
    for_pieces(next, [&](unsigned first, unsigned last) {
      Softmax<float> piece;
      for_others(first, last, [&](const Other& other, bool counts) {
        const Pair pair = complete(other);
        piece.add(counts ? pair.logit : -INFINITY, pair.summand);
      });
      whole.add(piece.highest, piece.mean(), piece.sum);
    });
    write(view_.result(pass), whole.mean(), false);
    if (lane_ == 0 && own_.end > 0)
      view_.queries.stats[view_.row_of(own_.point, head_)] = whole.stats();
  }

  __device__ __forceinline__ void pull_back(unsigned position, const Member& next) {
    const Stats<float> stats =
        kOwnsKeys ? Stats<float>{} : view_.queries.stats[view_.row_of(own_.point, head_)];
    const Vector out = kOwnsKeys ? Vector{} : read(view_.queries.out);
    if (has_sums()) bins_.wait();
    Summary<float> own;
    if (!kOwnsKeys) {
      own = {stats[0], normaliser(stats[1]),
             -reduce_lanes(add_dot(0.f, y_, out), 1, kLanes, Plus{})};
      if (lane_ == 0 && own_.end > 0) summaries_[position] = own;
    }
    const bool has_bins = has_sums() && lane_ < Traits::axes(view_);
    for_pieces(next, [&](unsigned first, unsigned last) {
      Vector sums[2] = {};
      for_others(first, last, [&](const Other& other, bool counts) {
        Pack<float, 2> bins;
        if (has_bins) bins = bins_.read(own_row(other));
        const Pair pair = complete(other);
        const Summary<float>& query = kOwnsKeys ? other.summary : own;
        const float weight = query.weight(counts ? pair.logit : -INFINITY);
        const float logit_grad = softmax_grad(weight, pair.weight_grad, -query.minus_delta);
        sums[0] = sums[0] + pair.summand * logit_grad;
        sums[1] = sums[1] + pair.dout * weight;
        if (has_bins && counts) {
          bins_.write(own_row(other), bins + Pack<float, 2>{logit_grad, weight});
        }
      });
      write(view_.result(pass), kOwnsKeys ? sums[0] : sums[0] * view_.scale, first > 0);
      if (kOwnsKeys) write(view_.dv, sums[1], first > 0);
    });
  }

  const WindowView<float>& view_;
  const int lane_, head_, part_;
  const bool is_active_;  // The own features and the tables are zero in any other lane.
  const uint32_t offset_;
  float* const bias_;
  Vector* const tables_;
  const Column<float, kChannelPack> xs_, ys_;  // of the others
  Summary<float>* const summaries_;
  const Bins<Traits, pass> bins_;
  uint32_t lines_[kTunedAxes];  // the address of the thread's pack in each axis's first row

  Member own_;
  Site site_, located_;  // the own one, and that of the lane's other in the next batch
  Vector x_, y_ = {};    // the scaled q and dout, or k and v
  Vector held_[kVectorTables][kTunedAxes] = {};
  uint32_t held_rows_ = ~0u;
  const uint32_t selector_ = pinned(0x4440 + lane_ % 4);
};

template <typename Traits, Pass pass>
__global__ void __launch_bounds__(kMostLookupThreads, 1)
    window_lookup_kernel(const __grid_constant__ WindowView<float> view) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 shared[];
  LookupSweep<Traits, pass>(view, reinterpret_cast<float*>(shared)).run();
#endif
}

}  // namespace pointattn::attention::window
