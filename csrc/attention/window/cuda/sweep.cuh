// What the kernels of window_attention have in common. Points are taken by their position in
// `order`. Each of three passes gives a block a tile of consecutive positions on one side, its own,
// and sweeps over the others of their windows. So every output has one owner.
//
// A tuned kernel leaves the rows that it cannot serve to the general kernel, which runs after it.
// So it does with results that are not finite: on the tensor cores a masked pair multiplies by
// zero, which would pass inf and NaN on to other windows.
#pragma once

#include "attention/cuda/view.cuh"
#include "attention/window/kernels.h"
#include "core/arena.h"
#include "primitives/cuda/joined.cuh"

namespace pointattn::attention::window {

// Forward, and backward into the queries, own queries. Backward into the keys owns keys and values.
enum class Pass { forward, queries, keys };

// The tuned kernel of a call. All passes take the same, so that they round their logits alike.
enum class Kind { none, plain, bias, tables, lookup };

// Look-ups serve so many axes, and rows whose offsets are below kFar / 2.
constexpr int kTunedAxes = 3, kFar = 1 << 26;

// TableTerms serves so many axes, and windows whose coordinates take so many values on each. Its
// instance for any sizes has the first tier of values, and those for Cubic tables the other two.
constexpr int kMostTableAxes = 2 * kTunedAxes, kMostValues = 48;

__host__ __device__ constexpr int values_of(int tier) {
  return tier == 0 ? 32 : tier == 1 ? 24 : kMostValues;
}

// The channels that the plain kernel takes, and with which its backward pass can be one.
constexpr int kMostPlainChannels = 256, kMostOnePassChannels = 32;

// The own positions of a block of tensor.cuh.
constexpr int kTensorTile = 64;

// The channels that the kernels with tables take for so many, or 0.
inline int tuned_channels(int channels) {
  for (const int size : {16, 32, 64, 96, 128}) {
    if (channels <= size) return size;
  }
  return 0;
}

struct Span {
  unsigned begin, end;
};

struct alignas(16) Member {
  int point;
  int begin, end;  // the positions of its others
  int window = 0;  // complemented if its coordinates leave it to the general kernel

  __device__ bool is_left() const { return window < 0; }
  __device__ Span others() const { return {unsigned(begin), unsigned(end)}; }
};

// What the kernels with tables need of a position.
struct alignas(16) Site {
  // Coordinates less those of the window's first query. For TableTerms they count from the window's
  // lowest, and each word holds two.
  int offsets[kTunedAxes];
  int point;

  __device__ __forceinline__ int16_t value(int axis) const {
    return offsets[axis % kTunedAxes] >> axis / kTunedAxes * 16;
  }

  __device__ __forceinline__ void set_value(int axis, uint16_t value) {
    int& word = offsets[axis % kTunedAxes];
    word = axis < kTunedAxes ? value : word | value << 16;
  }
};

// What a tuned kernel has left of a row and head.
enum class Left : uint8_t { nothing, result, result_and_sums };

// One side of a call: the queries, or the keys.
struct Positions {
  int count;
  IndexView ptr, order, coords;
  Member* members = nullptr;
  Site* sites = nullptr;
  int* listed = nullptr;       // how often each point is in `order`
  int* tile_values = nullptr;  // for TableTerms: the most that any window of a tile takes
  Left* left = nullptr;        // by head first

  explicit Positions(const Partition& x)
      : count(static_cast<int>(x.order.view.size)),
        ptr(x.ptr.view),
        order(x.order.view),
        coords(x.coords ? x.coords->view : IndexView{}) {}

  // From the first other of one position to the last of another. The whole warp calls this.
  __device__ __forceinline__ Span others_of(unsigned first, unsigned last) const {
    return {uniform(members[first].begin), uniform(members[last].end)};
  }
};

// How the queries and the keys lie in their windows.
struct Layout {
  Positions of_queries, of_keys;
  IndexView start;
  bool borrows;
  Kind kind = Kind::none;
  int2* extremes = nullptr;  // for TableTerms: the lowest and highest offset, by group and axis
  unsigned long long* left_count = nullptr;  // about how many rows the tuned kernel has left
};

// What backward needs of a query and head.
template <typename A>
struct alignas(16) Summary {
  A highest, normaliser;
  A minus_delta;  // -dout . out
  A lse = 0;      // for the plain kernel; see lse_of()

  __device__ __forceinline__ A weight(A logit) const {
    return exp_nonpositive(logit - highest) * normaliser;
  }
};

// On the tensor cores, exponents count in powers of two. That is exact enough up to this logit.
template <typename T>
constexpr float kLargestLogit = sizeof(T) == 2 ? 4096 : 256;

// The log-sum-exp in powers of two. It is NaN where that is not exact enough, which spoils all that
// depends on the query, and so leaves that to the general kernel.
template <typename T>
__device__ __forceinline__ float lse_of(const Summary<float>& query) {
  if (query.normaliser == 0) return INFINITY;
  if (!(fabs(query.highest) <= kLargestLogit<T>)) return NAN;
  return fma(query.highest, kLog2e, -__log2f(query.normaliser));
}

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
  int margin;  // rows before the table's first, which like any after its last are clamped ones

  __host__ __device__ bool wants(int table) const { return starts[table] >= 0; }
};

template <typename T>
struct WindowView : View<T>, Layout {
  using A = Acc<T>;

  Summary<A>* summaries = nullptr;  // by head and position; written before the keys' pass

  // For TableTerms: the tables as its instances read them, by tier. An instance takes the tiles
  // that have more than `served_values` and suit it.
  uint4* fragments = nullptr;
  float* bias_rows = nullptr;
  int tiers = 1, served_values = 0;
  int* most_values = nullptr;  // of any tile
  long long* worth = nullptr;  // of running the instances at all; negative if they serve few pairs

  // By head, how many tiles have been claimed.
  Claims* claims = nullptr;
  bool is_deterministic = false;  // whether the table gradients must repeat bit for bit

  T *out, *rest, *dq, *dk, *dv;  // for writing
  int result_heads;              // from one point's row of those to the next

  // Blocks are numbered by part, then head. Part p takes every parts-th tile, or claims them.
  int parts = 0;
  PartSums<A> sums = {};

  explicit WindowView(const WindowParams& x)
      : View<T>(x),
        Layout{Positions(x.of_queries), Positions(x.of_keys), x.start.view, x.borrows},
        out(data_or_null<T>(x.queries.out)),
        rest(data_or_null<T>(x.queries.rest)),
        dq(data_or_null<T>(x.queries.dq)),
        dk(data_or_null<T>(x.keys.dk)),
        dv(data_or_null<T>(x.keys.dv)),
        result_heads(x.queries.dq && x.heads() ? x.queries.dq->stride(0) / x.channels()
                                               : x.heads()) {}

  __host__ __device__ const Positions& own(Pass pass) const {
    return pass == Pass::keys ? of_keys : of_queries;
  }

  __host__ __device__ const Positions& others(Pass pass) const {
    return pass == Pass::keys ? of_queries : of_keys;
  }

  __device__ __forceinline__ bool is_all_left() const { return kind == Kind::none || *worth < 0; }

  // The keys of an average window.
  int64_t mean_size() const { return of_keys.count / std::max<int64_t>(of_keys.ptr.size - 1, 1); }

  // Whether all rows can be read V channels at a time.
  template <int V>
  bool has_packs() const {
    const auto& [q, dout, given_out, given_rest, stats] = this->queries;
    return this->channels % V == 0 && std::ranges::all_of(std::array{q, dout, given_out, given_rest,
                                                                     this->keys.k, this->keys.v},
                                                          is_aligned<V, T>);
  }

  __device__ __forceinline__ void leave(Pass pass, int head, unsigned position, Left what) const {
    own(pass).left[add_product(position, head, own(pass).count)] = what;
    atomicAdd(left_count, 1);
  }

  __device__ __forceinline__ Summary<A>* summaries_of(int head) const {
    return summaries + int64_t{head} * of_queries.count;
  }

  // A team of `lanes` threads finds it, V channels at a time.
  template <int V>
  __device__ __forceinline__ Summary<A> summarise(int point, int head, int lane, int lanes) const {
    const auto& x = this->queries;
    const Stats<A> stats = x.stats[row_of(point, head)];
    A delta = 0;
    for (int channel = lane * V; channel < this->channels; channel += lanes * V) {
      const auto of = [&](Rows<T> rows) {
        return widen(load<V>(row_at(rows, point, head * this->channels + channel)));
      };
      delta = add_dot(delta, of(x.dout), kHasRest<T> ? of(x.out) + of(x.rest) : of(x.out));
    }
    return {stats[0], normaliser(stats[1]), -reduce_lanes(delta, 1, lanes, Plus{})};
  }

  __device__ __forceinline__ T* result(Pass pass) const {
    return pass == Pass::forward ? out : pass == Pass::queries ? dq : dk;
  }

  __device__ __forceinline__ int64_t row_of(int64_t point_or_slot, int head) const {
    return point_or_slot * this->heads + head;
  }

  // Where a point's head begins in what the pass writes.
  __device__ __forceinline__ int64_t result_at(uint32_t point, int head) const {
    return add_product(uint32_t(head), point, result_heads) * this->channels;
  }

  // One thread makes all additions to an element, so their order is fixed.
  __device__ __forceinline__ A* sums_of(int part, int head) const {
    return sums.data + row_of(part, head) * sums.size;
  }

  // The tile after `last` for one of `workers`, which each begin with two of their own. Windows
  // differ in size, so tiles go to whoever is free, unless sums must keep their order.
  template <Pass pass>
  __device__ __forceinline__ unsigned claim(int head, unsigned last, unsigned workers) const {
    if (pass != Pass::forward && is_deterministic && sums.size > 0) return last + workers;
    return 2 * workers + atomicAdd(&claims[head].of_pass[int(pass)], 1);
  }

  // Asks L2 for a pack of the rows that a pass reads, a tile before it does. Mostly the others are
  // the same points; an address that is out of bounds does no harm.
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

// What a kernel with tables knows of a call as it is compiled: at most so many channels and axes,
// and a tier of values. With `fixed_tables` it has exactly these channels, axes and tables, which
// saves it registers and branches.
template <int most_channels, int most_axes = kTunedAxes, unsigned fixed_tables = 0, int tier = 0>
struct Traits {
  static constexpr bool kIsFixed = fixed_tables > 0;
  static constexpr int kChannels = most_channels, kAxes = most_axes, kTier = tier,
                       kValues = values_of(tier);

  // Whether it must be sparing with shared memory.
  static constexpr bool kIsLarge = kChannels > 32 || kAxes > kTunedAxes || kValues > 32;

  // For the tensor cores: the lines of a vector table, a block's own positions, its threads, and
  // its first load of others. That is longer, as small windows stick out of a tile at both ends.
  static constexpr int kRows = 2 * kValues, kTile = kTensorTile, kThreads = 2 * kTile,
                       kMostOthers = kIsLarge ? kTile : kTile + 32;

  static constexpr bool may_have(Table table) { return !kIsFixed || fixed_tables >> table & 1; }

  template <typename T>
  static bool fits(const WindowView<T>& view) {
    return view.channels == kChannels && view.axes == kAxes && view.given == fixed_tables &&
           view.template has_packs<kLoadWidth<T>>();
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

// Checks the windows, and fills both sides of a view, given its kind.
template <typename T>
void list_members(const Launcher& launch, Arena& arena, bool is_cross, WindowView<T>& view);

// Forward, or with `dout` all of backward. With `adds_dq` the keys' pass does the queries' work
// too.
template <typename T>
void run_plain(const Launcher& launch, Arena& arena, const WindowView<T>& view, bool adds_dq);

// Runs a pass, or what the plain kernel has left of it, and overwrites those of the table gradients
// that belong to it.
template <Pass pass, typename T>
void run_pass(const Launcher& launch, const Params& params, WindowView<T> view);

}  // namespace pointattn::attention::window
