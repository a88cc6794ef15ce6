// A pass of window_attention for any type and size, in the layout of sweep.cuh. After a tuned
// kernel it takes only the rows that were left.
// Block:  a tile of one head. It writes one slice of the channels, though logits take all slices.
// Team:   one own position; it takes the others one by one. Where few rows are left, the teams of
//         a warp share one.
// Thread: a pack of channels in each slice. The first lanes of a team also take an axis each.
// Shared: the head's vector tables, unless they are in `copies`. For table gradients, each team's
//         histograms over the table rows, of logit gradients and of weights; their product with the
//         own vectors is added to the part's sums after each tile. Large histograms lie in `spill`,
//         or else each pair adds to the sums itself, which small windows make cheaper.
#pragma once

#include "attention/window/cuda/sweep.cuh"

namespace pointattn::attention::window {

constexpr int kTeamThreads = 256;
constexpr int kFewRows = 32;  // for each part

template <typename A>
struct Teams {
  int lanes, slices;
  int histograms;  // a team has 0, 1 or 2
  int stride;      // from one to the next
  int64_t table;   // elements of each vector table of a head, as copy_tables() writes them
  A *copies, *spill;

  __host__ __device__ int staged() const { return copies ? 0 : kVectorTables * table; }
  __host__ __device__ int count() const { return kTeamThreads / lanes; }
  __host__ __device__ int64_t bins() const { return int64_t{histograms} * count() * stride; }

  // Elements of shared memory before the histograms: the tables, the own vectors, and a pack of
  // flags.
  __host__ __device__ int before_bins() const {
    return staged() + (histograms * kTeamThreads + 1) * kSumWidth<A>;
  }
};

// Widens a head's vector tables. Zeros stand for an absent one, and in a last row for absent axes.
template <typename T>
__device__ void copy_tables(const WindowView<T>& view, int head, int64_t size, Acc<T>* target,
                            unsigned first, unsigned step) {
#pragma unroll
  for (int t = 0; t < kVectorTables; ++t) {
#pragma unroll 4
    for (unsigned i = first; i < size; i += step) {
      const unsigned slot = i / view.channels, channel = i % view.channels;
      const bool exists = view.tables[t] && slot < view.table_rows;
      target[t * size + i] =
          exists ? view.tables[t][view.row_of(slot, head) * view.channels + channel] : 0;
    }
  }
}

template <typename T>
__global__ void copy_tables_kernel(const __grid_constant__ WindowView<T> view,
                                   Teams<Acc<T>> teams) {
  if (view.kind != Kind::none && *view.left_count == 0) return;
  const int head = blockIdx.x % view.heads;
  copy_tables(view, head, teams.table, teams.copies + head * kVectorTables * teams.table,
              blockIdx.x / view.heads * kTeamThreads + threadIdx.x, teams.table);
}

template <typename T, Pass pass>
class GeneralSweep {
  using A = Acc<T>;
  using Vector = Channels<T>;
  static constexpr int V = kSumWidth<T>;
  static constexpr bool kOwnsKeys = pass == Pass::keys;
  static constexpr Table kOwnTable = kOwnsKeys ? kTableK : kTableQ;

 public:
  __device__ GeneralSweep(const WindowView<T>& view, const Teams<A>& teams, A* shared)
      : view_(view),
        teams_(teams),
        lane_(threadIdx.x % teams.lanes),
        team_(threadIdx.x / teams.lanes),
        slice_(blockIdx.x % teams.slices),
        head_(blockIdx.x / teams.slices % view.heads),
        part_(blockIdx.x / teams.slices / view.heads),
        column_((slice_ * teams.lanes + lane_) * V),
        sharers_(!is_all_left_ && *view.left_count <= kFewRows * view.parts ? kWarp / teams.lanes
                                                                            : 1),
        shared_(shared),
        tables_(teams.copies ? teams.copies + head_ * kVectorTables * teams.table : shared),
        bins_(teams.spill ? teams.spill + blockIdx.x * teams.bins()
                          : shared + teams.before_bins()) {}

  // The block looks at as many rows as it has threads, and then takes the tiles with any left.
  __device__ __forceinline__ void run() {
    unsigned& busy_tiles = reinterpret_cast<unsigned&>(shared_[teams_.before_bins() - 1]);
    const int rows = teams_.count() / sharers_, tiles = kTeamThreads / rows;
    bool has_tables = teams_.copies;
    for (int64_t tile = part_; tile * rows < own().count; tile += tiles * int64_t{view_.parts}) {
      const auto first_of = [&](int later) { return (tile + later * int64_t{view_.parts}) * rows; };
      __syncthreads();
      if (threadIdx.x == 0) busy_tiles = 0;
      __syncthreads();
      const int later = threadIdx.x / rows;
      if (left_of(first_of(later) + threadIdx.x % rows) != Left::nothing) {
        atomicOr(&busy_tiles, 1u << later);
      }
      __syncthreads();
      for (unsigned busy = uniform(busy_tiles); busy; busy &= busy - 1) {
        if (!std::exchange(has_tables, true))
          copy_tables(view_, head_, teams_.table, shared_, threadIdx.x, kTeamThreads),
              __syncthreads();
        take_row(first_of(__ffs(busy) - 1) + team_ / sharers_);
        __syncwarp();
      }
    }
  }

 private:
  // q and dout, or k and v, as they are read.
  struct Given {
    Pack<T, V> x, y = {};
  };

  // The same, widened, and with the scale in q.
  struct Features {
    Vector x, y;
  };

  struct Pair {
    int slot;          // the table row on this lane's axis
    Summary<A> query;  // in the keys' pass
    A logit, weight_grad;
    Vector summand, dout;  // this thread's channels of what goes into out, dq or dk, and into dv
  };

  __device__ __forceinline__ const Positions& own() const { return view_.own(pass); }
  __device__ __forceinline__ const Positions& others() const { return view_.others(pass); }

  __device__ __forceinline__ Left left_of(int64_t position) const {
    if (position >= own().count) return Left::nothing;
    if (is_all_left_ || own().members[position].is_left()) return Left::result_and_sums;
    return own().left[int64_t{head_} * own().count + position];
  }

  __device__ __forceinline__ void take_row(int64_t position) {
    own_ = own().members[min(position, int64_t{own().count} - 1)];
    left_ = left_of(position);
    if (left_ == Left::nothing) own_.end = own_.begin;
    const int64_t size = own_.end - own_.begin, sharer = team_ & (sharers_ - 1);
    const int bits = __popc(sharers_ - 1);
    own_.end = own_.begin + (size * (sharer + 1) >> bits), own_.begin += size * sharer >> bits;
    if (keeps_histograms()) {
      __syncthreads();
      for (int64_t i = threadIdx.x; i < teams_.bins(); i += kTeamThreads) bins_[i] = 0;
      __syncthreads();
    }
    held_ = features(read(own_.point, column_, !kOwnsKeys), !kOwnsKeys);
    if constexpr (pass == Pass::forward) {
      attend();
    } else {
      pull_back(position);
    }
    if (keeps_histograms()) add_table_grads();
  }

  __device__ __forceinline__ bool keeps_histograms() const {
    return pass != Pass::forward && teams_.histograms > 0;
  }

  __device__ __forceinline__ A* histogram(int which, int team) const {
    return bins_ + (int64_t{which} * teams_.count() + team) * teams_.stride;
  }

  // A function from a tensor's rows to this pack of them. Beyond the channels it is zero.
  __device__ __forceinline__ auto pack_at(int point, int column) const {
    return [=, this](Rows<T> x) {
      const T* const source = row_at(x, point, head_ * view_.channels + column);
      using Pair = Word<kPlainPack * sizeof(T)>;
      Pack<Pair, V / kPlainPack> pairs = {};
#pragma unroll
      for (int c = 0; c < V; c += kPlainPack) {
        if (column + c < view_.channels)
          pairs[c / kPlainPack] = __ldg(reinterpret_cast<const Pair*>(source + c));
      }
      return same_bits<Pack<T, V>>(pairs);
    };
  }

  __device__ __forceinline__ void write(T* rows, const Vector& pack) const {
    T* const target = rows + view_.result_at(own_.point, head_) + column_;
#pragma unroll
    for (int c = 0; c < V; c += kPlainPack) {
      if (column_ + c < view_.channels) store(target + c, Pack<A, 2>{pack[c], pack[c + 1]});
    }
  }

  __device__ __forceinline__ Given read(int point, int column, bool is_query) const {
    const auto of = pack_at(point, column);
    if (!is_query) return {of(view_.keys.k), of(view_.keys.v)};
    return {of(view_.queries.q), pass == Pass::forward ? Pack<T, V>{} : of(view_.queries.dout)};
  }

  __device__ __forceinline__ Features features(const Given& given, bool is_query) const {
    return {widen(given.x) * (is_query ? view_.scale : 1), widen(given.y)};
  }

  // Adds T(e) of each vector table to its sum. The rows of three axes are on their way at once.
  __device__ __forceinline__ void add_rows(Vector (&sums)[kVectorTables], int own_slot,
                                           int column) const {
#pragma unroll 1
    for (int a = 0; a < view_.axes && teams_.table; a += 3) {
#pragma unroll
      for (int u = 0; u < 3; ++u) {
        const int slot = __shfl_sync(kAllLanes, own_slot, a + u, teams_.lanes);
#pragma unroll
        for (int t = 0; t < kVectorTables; ++t) {
          const A* const row = row_at<A>({tables_ + t * teams_.table, view_.channels},
                                         a + u < view_.axes ? slot : view_.table_rows, column);
          const uint4 bits = *reinterpret_cast<const uint4*>(row);
          sums[t] = sums[t] + same_bits<Vector>(bits);
        }
      }
    }
  }

  // All passes find the very same logit. `given` is the other's share of this block's slice.
  __device__ __forceinline__ void complete(Pair& pair, int other, const Given& given) const {
    Pack<A, pass == Pass::forward ? 1 : 2> dots = {};
    if (view_.tables[kTableBias] && lane_ < view_.axes) {
      dots[0] = view_.tables[kTableBias][view_.row_of(pair.slot, head_)];
    }
    const auto take = [&](int column, const Features& own, const Features& theirs) {
      const Features &query = kOwnsKeys ? theirs : own, &key = kOwnsKeys ? own : theirs;
      Vector sums[kVectorTables] = {key.x, {}, key.y};
      add_rows(sums, pair.slot, column < view_.channels ? column : 0);
      if (column < view_.channels) {
        dots[0] = add_dot(dots[0], query.x, sums[kTableQ]);
        if (view_.tables[kTableK]) dots[0] = add_dot(dots[0], key.x, sums[kTableK]);
        if (pass != Pass::forward) dots[1] = add_dot(dots[1], query.y, sums[kTableV]);
      }
      if (column != column_) return;
      pair.summand =
          kOwnsKeys ? query.x + sums[kTableK] : sums[pass == Pass::forward ? kTableV : kTableQ];
      pair.dout = query.y;
    };
    if (teams_.slices == 1) take(column_, held_, features(given, kOwnsKeys));
#pragma unroll 1
    for (int slice = 0; slice < teams_.slices && teams_.slices > 1; ++slice) {
      const int column = (slice * teams_.lanes + lane_) * V;
      take(column, features(read(own_.point, column, !kOwnsKeys), !kOwnsKeys),
           features(read(other, column, kOwnsKeys), kOwnsKeys));
    }
#pragma unroll
    for (int bit = 1; bit < kWarp; bit *= 2) {
      if (bit < teams_.lanes) dots = add_across_lanes(dots, bit, 2 * bit);
    }
    pair.logit = dots[0], pair.weight_grad = dots[pass != Pass::forward];
  }

  // Calls take(pair, whether it counts) for each other, and carry() after each piece of them. The
  // teams of a warp stay in step. The next other and its coordinate are on their way meanwhile.
  template <typename Take, typename Carry>
  __device__ __forceinline__ void for_pairs(Take take, Carry carry) const {
    const int size = own_.end - own_.begin;
    const int longest =
        uniform(reduce_lanes(size, teams_.lanes, kWarp, [](int a, int b) { return max(a, b); }));
    if (longest == 0) return;
    const auto point_at = [&](unsigned j) {
      return others().members[j < size ? own_.begin + j : 0].point;
    };
    // As its first and last word, since widening it would make the warp wait for it at once.
    const auto words = [&](const IndexView& coords, int point) {
      const int count = coords.width / sizeof(int);
      const int* const word = row_at<int>(
          {static_cast<const int*>(coords.data), view_.axes * count}, point, lane_ * count);
      return lane_ < view_.axes ? int2{__ldg(word), __ldg(word + count - 1)} : int2{};
    };
    const auto value = [](const IndexView& coords, int2 x) {
      return coords.width > 4 ? same_bits<int64_t>(x) : x.x;
    };
    int other = point_at(0), next = point_at(1);
    int2 far = words(others().coords, other);
    Given coming = read(other, column_, kOwnsKeys);
    const int64_t here = value(own().coords, words(own().coords, own_.point));
#pragma unroll 1
    for (unsigned j = 0; j < longest; ++j) {
      const int64_t there = value(others().coords, far);
      const int row =
          kOwnsKeys ? row_of_pair(there, here, view_.rows) : row_of_pair(here, there, view_.rows);
      Pair pair{lane_ < view_.axes ? lane_ * view_.rows + row : 0};
      if (kOwnsKeys && j < size) pair.query = view_.summaries_of(head_)[own_.begin + j];
      const int after_next = point_at(j + 2);
      far = words(others().coords, next);
      complete(pair, other, std::exchange(coming, read(next, column_, kOwnsKeys)));
      other = next;
      next = after_next;
      take(pair, j < size);
      if ((j + 1) % kPiece == 0) carry();
      __syncwarp();
    }
    carry();
  }

  // The softmax-weighted mean of value(pair).
  template <typename Value>
  __device__ __forceinline__ Softmax<A> average(Value value) const {
    Softmax<A> whole, piece;
    for_pairs(
        [&](const Pair& pair, bool counts) {
          if (counts) piece.add(pair.logit, value(pair));
        },
        [&] {
          whole.add(piece.highest, piece.mean(), piece.sum);
          piece = {};
        });
    whole.merge_groups(teams_.lanes, sharers_ * teams_.lanes);
    return whole;
  }

  __device__ __forceinline__ bool writes() const {
    return left_ != Left::nothing && (team_ & (sharers_ - 1)) == 0 && column_ < view_.channels;
  }

  __device__ __forceinline__ void attend() const {
    const Softmax<A> softmax = average([](const Pair& pair) { return pair.summand; });
    if (!writes()) return;
    const Vector mean = softmax.mean();
    write(view_.result(pass), mean);
    if constexpr (kHasRest<T>) {
      if (view_.rest) write(view_.rest, rest_of<T>(mean));
    }
    if (column_ == 0) view_.queries.stats[view_.row_of(own_.point, head_)] = softmax.stats();
  }

  __device__ __forceinline__ Summary<A> summarise() const {
    const bool is_redone = left_ != Left::nothing && !own_.is_left() && !is_all_left_;
    if (sizeof(T) == 2 && view_.kind == Kind::tables && __any_sync(kAllLanes, is_redone)) {
      // The forward pass may have run on the tensor cores, whose logits differ by their rounding.
      const Softmax<A> softmax = average([](const Pair& pair) { return Vector{pair.weight_grad}; });
      return {softmax.highest, normaliser(softmax.sum), -softmax.mean()[0]};
    }
    return view_.template summarise<kPlainPack>(own_.point, head_, lane_, teams_.lanes);
  }

  __device__ __forceinline__ void pull_back(int64_t position) const {
    Summary<A> query = kOwnsKeys ? Summary<A>{} : summarise();
    if (!kOwnsKeys && writes() && column_ == 0) view_.summaries_of(head_)[position] = query;

    Vector result = {}, dv = {}, result_piece = {}, dv_piece = {};
    const bool has_sums = view_.sums.size > 0 && left_ == Left::result_and_sums;
    const auto take = [&](const Pair& pair, bool counts) {
      if (kOwnsKeys) query = pair.query;
      const A weight = query.weight(pair.logit);
      const A logit_grad = softmax_grad(weight, pair.weight_grad, -query.minus_delta);
      if (view_.sums.size > 0 && !keeps_histograms()) {
        add_pair(pair.slot, weight, logit_grad, counts && has_sums);
      }
      if (!counts) return;
      result_piece = result_piece + pair.summand * logit_grad;
      dv_piece = dv_piece + pair.dout * weight;
      if (lane_ >= view_.axes || !has_sums) return;
      if (teams_.histograms > 0) histogram(0, team_)[pair.slot] += logit_grad;
      if (teams_.histograms > 1) histogram(1, team_)[pair.slot] += weight;
    };
    for_pairs(take, [&] {
      result = result + result_piece;
      dv = dv + dv_piece;
      result_piece = dv_piece = {};
    });
    result = add_across_lanes(result, teams_.lanes, sharers_ * teams_.lanes);
    if (kOwnsKeys) dv = add_across_lanes(dv, teams_.lanes, sharers_ * teams_.lanes);
    if (!writes()) return;
    write(view_.result(pass), kOwnsKeys ? result : result * view_.scale);
    if (kOwnsKeys) write(view_.dv, dv);
  }

  // Adds the thread's pack to a row of a table's sums. The very first thread of a team has the
  // bias.
  __device__ __forceinline__ void add_to_sums(Table table, int axis, int slot,
                                              const Vector& terms) const {
    if (!view_.sums.wants(table) || column_ >= (table == kTableBias ? 1 : view_.channels)) return;
    const int row = axis * (view_.sums.rows - view_.rows) + view_.sums.margin + slot;
    A* const sums = sums_ + view_.sums.starts[table];
    if (table == kTableBias) return void(atomicAdd(sums + row, terms[0]));
    atomic_add(sums + add_product(column_, row, view_.sums.channels), terms);
  }

  // Without histograms. The whole warp calls this.
  __device__ __forceinline__ void add_pair(int own_slot, A weight, A logit_grad, bool adds) const {
#pragma unroll 1
    for (int a = 0; a < view_.axes; ++a) {
      const int slot = __shfl_sync(kAllLanes, own_slot, a, teams_.lanes);
      if (adds) add_to_sums(kOwnTable, a, slot, held_.x * logit_grad);
      if (!adds || kOwnsKeys) continue;
      add_to_sums(kTableV, a, slot, held_.y * weight),
          add_to_sums(kTableBias, a, slot, {logit_grad});
    }
  }

  // Here a team takes table rows.
  __device__ __forceinline__ void add_table_grads() const {
    Vector* const factors = reinterpret_cast<Vector*>(shared_ + teams_.staged());
    const bool adds = column_ < view_.channels && left_ == Left::result_and_sums;
    factors[threadIdx.x] = adds ? held_.x : Vector{};
    if (teams_.histograms > 1) factors[kTeamThreads + threadIdx.x] = adds ? held_.y : Vector{};
    __syncthreads();
    if (column_ >= view_.channels) return;
    for (int slot = team_; slot < view_.table_rows; slot += teams_.count()) {
      for (int which = 0; which < teams_.histograms; ++which) {
        Vector sum = {};
        A total = 0;
        const A* bin = histogram(which, 0) + slot;
#pragma unroll 8
        for (int i = lane_; i < kTeamThreads; i += teams_.lanes, bin += teams_.stride) {
          sum = sum + factors[which * kTeamThreads + i] * *bin;
          total += *bin;
        }
        const int axis = slot / view_.rows;
        which ? add_to_sums(kTableV, axis, slot, sum) : add_to_sums(kOwnTable, axis, slot, sum);
        if (which == 0) add_to_sums(kTableBias, axis, slot, {total});
      }
    }
  }

  const WindowView<T>& view_;
  const Teams<A>& teams_;
  const int lane_, team_, slice_, head_, part_, column_;
  const bool is_all_left_ = view_.is_all_left();
  const int sharers_;  // the teams that take one row
  A *const shared_, *const tables_, *const bins_;
  A* const sums_ = view_.sums_of(part_, head_);
  Member own_;
  Left left_;
  Features held_;  // of the own position, in this block's slice
};

template <typename T, Pass pass>
__global__ void __launch_bounds__(kTeamThreads, 2)
    window_general_kernel(const __grid_constant__ WindowView<T> view, Teams<Acc<T>> teams) {
  extern __shared__ uint4 shared[];
  if (view.kind != Kind::none && *view.left_count == 0) return;
  GeneralSweep<T, pass>(view, teams, reinterpret_cast<Acc<T>*>(shared)).run();
}

}  // namespace pointattn::attention::window
