// What the kernels of window_attention have in common. Points are taken by their position in
// `order`. Each of three passes gives a block a tile of consecutive positions, its own, and sweeps
// over the others of their windows. So every output has one owner.
#pragma once

#include "attention/cuda/view.cuh"
#include "attention/window/kernels.h"

namespace pointattn::attention::window {

// Forward, and backward into the queries, own queries. Backward into the keys owns keys and values.
enum class Pass { forward, queries, keys };

// What the tuned kernels serve: so many axes, and offsets below kFar.
constexpr int kTunedAxes = 3, kFar = 1 << 26;

// The channels that the tuned kernels take for so many, or 0.
inline int tuned_channels(int channels) {
  return channels <= 16 ? 16 : channels <= 32 ? 32 : channels <= 64 ? 64 : 0;
}

struct alignas(16) Member {
  int point;
  int begin, end;  // the positions of its window
  int filler = 0;  // A wide load reads this too.
};

// What the tuned kernels need of an other.
struct alignas(16) Site {
  // Coordinates less those of the window's first member; for TableTerms, less the window's lowest.
  int offsets[kTunedAxes];
  int point;
};

// What backward needs of a query and head.
template <typename A>
struct alignas(16) Summary {
  A highest, normaliser;
  A delta;  // dout . out
  A filler = 0;

  __device__ __forceinline__ A weight(A logit) const {
    return exp_nonpositive(logit - highest) * normaliser;
  }
};

struct alignas(16) Claims {
  unsigned of_pass[3];
};

// Each part and head has its own sums for the table gradients. They are padded, so that the tuned
// kernels check no bounds, and laid out [table][axis][row][channel].
template <typename A>
struct PartSums {
  A* data;
  int64_t size;             // of one part and head; 0 if no table wants a gradient
  int64_t starts[kTables];  // negative for an unwanted table
  int rows, channels;

  __host__ __device__ bool wants(int table) const { return starts[table] >= 0; }

  // `threads` threads clear one part and head, and must meet before they add to it.
  __device__ __forceinline__ void clear(A* own, int thread, int threads) const {
    for (int64_t i = thread; i < size / kSumWidth<A>; i += threads) {
      reinterpret_cast<uint4*>(own)[i] = {};
    }
  }
};

template <typename T>
struct WindowView : View<T> {
  using A = Acc<T>;

  int points;
  IndexView coords;

  // By position.
  const Member* members = nullptr;
  const Site* sites = nullptr;
  Summary<A>* summaries = nullptr;  // by head first; the queries' pass writes them for the keys'

  // For TableTerms.
  const uint4* table_fragments = nullptr;
  const float* bias_rows = nullptr;

  // For the tuned kernels: by head, how many tiles have been claimed.
  Claims* claims = nullptr;
  bool is_ordered = false;  // whether the table gradients must repeat bit for bit

  // Set to leave a call to the general kernel; null where no tuned kernel runs.
  int* declined = nullptr;

  T *out, *rest, *dq, *dk, *dv;  // for writing; contiguous

  // Blocks are numbered by part, then head. Part p takes every parts-th tile, or claims them.
  int parts = 0;
  PartSums<A> sums = {};

  explicit WindowView(const WindowParams& x)
      : View<T>(x),
        points(x.points()),
        coords(x.coords ? x.coords->view : IndexView{}),
        out(data_or_null<T>(x.queries.out)),
        rest(data_or_null<T>(x.queries.rest)),
        dq(data_or_null<T>(x.queries.dq)),
        dk(data_or_null<T>(x.keys.dk)),
        dv(data_or_null<T>(x.keys.dv)) {}

  __device__ __forceinline__ T* result(Pass pass) const {
    return pass == Pass::forward ? out : pass == Pass::queries ? dq : dk;
  }

  __device__ __forceinline__ int64_t row_of(int64_t point_or_slot, int head) const {
    return point_or_slot * this->heads + head;
  }

  // One thread makes all additions to an element, so their order is fixed.
  __device__ __forceinline__ A* sums_of(int part, int head) const {
    return sums.data + row_of(part, head) * sums.size;
  }

  // The tile after `last` for one of `workers`, which each begin with two of their own. Windows
  // differ in size, so tiles go to whoever is free, unless sums must keep their order.
  template <Pass pass>
  __device__ __forceinline__ unsigned claim(int head, unsigned last, unsigned workers) const {
    if (pass != Pass::forward && is_ordered && sums.size > 0) return last + workers;
    return 2 * workers + atomicAdd(&claims[head].of_pass[int(pass)], 1);
  }

  // Asks L2 for a pack of the rows that a pass reads, a tile before it does.
  template <Pass pass>
  __device__ __forceinline__ void prefetch(int point, int offset) const {
    const auto ask = [&](Rows<T> rows) {
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(rows.data + add_product(offset, point, rows.stride)));
    };
    ask(this->queries.q), ask(this->keys.k), ask(this->keys.v);
    if (pass != Pass::forward) ask(this->queries.dout);
    if (pass == Pass::queries) ask(this->queries.out);
    if (pass == Pass::queries && kHasRest<T>) ask(this->queries.rest);
  }
};

// What a tuned kernel knows of a call as it is compiled: at most so many channels, and with
// `fixed_axes` exactly these channels, axes and tables. That saves it registers and branches.
template <int most_channels, int fixed_axes = 0, unsigned fixed_tables = 0, int most_rows = 64>
struct Traits {
  static constexpr bool kIsFixed = fixed_axes > 0;
  static constexpr int kChannels = most_channels, kAxes = kIsFixed ? fixed_axes : kTunedAxes;

  // For the tensor cores: the rows of a vector table, a block's own positions, its threads, and its
  // first load of others. That is longer, as small windows stick out of a tile at both ends.
  static constexpr int kRows = most_rows, kTile = 64, kThreads = 2 * kTile,
                       kMostOthers = kTile + 32;

  static constexpr bool may_have(Table table) { return !kIsFixed || fixed_tables >> table & 1; }

  template <typename T>
  static bool fits(const WindowView<T>& view) {
    return view.channels == kChannels && view.axes == kAxes && view.given == fixed_tables &&
           std::ranges::all_of(std::array{view.queries.q, view.keys.k, view.keys.v,
                                          view.queries.dout, view.queries.out, view.queries.rest},
                               is_aligned<kLoadWidth<T>, T>);
  }

  template <typename T>
  __device__ __forceinline__ static int channels(const WindowView<T>& view) {
    return kIsFixed ? kChannels : view.channels;
  }

  template <typename T>
  __device__ __forceinline__ static int axes(const WindowView<T>& view) {
    return kIsFixed ? kAxes : view.axes;
  }

  template <typename T>
  __device__ __forceinline__ static bool has(const WindowView<T>& view, Table table) {
    return (kIsFixed ? fixed_tables : view.given) >> table & 1;
  }
};

// `x`, which the compiler must now keep in a register, and cannot work out anew at each use.
__device__ __forceinline__ uint32_t pinned(uint32_t x) {
  return __shfl_sync(kAllLanes, x, threadIdx.x % kWarp);
}

// What rounding to T takes from `x`.
template <typename T, int V>
__device__ __forceinline__ Pack<float, V> rest_of(const Pack<float, V>& x) {
  return x + widen(convert<T>(x)) * -1.f;
}

// Runs a pass, and overwrites those of the table gradients that belong to it.
template <Pass pass, typename T>
void run_pass(const Launcher& launch, const Params& params, WindowView<T> view);

}  // namespace pointattn::attention::window
