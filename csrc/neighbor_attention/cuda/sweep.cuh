// The layout shared by the attention kernels, which sweep over a graph's segments.
//
// Block:  one head, one tile of its channels, and one of several interleaved shares of the
//         segments. Blocks stay for the whole sweep, and move through the rows together, which
//         keeps the keys of the current cloud in L2.
// Warp:   one task at a time: a few rows of about equal length, or one piece of a long row.
// Team:   the lanes that share a segment. For each batch of its edges, every lane loads and checks
//         one.
// Group:  the lanes of a team that cover the tile. In step s it takes the edge that its lane s
// loaded. Thread: one pack of channels.
#pragma once

#include "neighbor_attention/cuda/segments.cuh"
#include "neighbor_attention/cuda/softmax.cuh"

namespace pointattn {

constexpr int kMinLanes = 4;

// An Attention, as kernels see it.
template <typename T>
struct Problem {
  Rows<T> q, k, v;
  IndexView index, rel;
  Scalars<T> tables[kTables], bias;
  int heads, channels, axes, table_rows;
  int lanes, tiles;
  bool has_biases;
  unsigned given = 0;  // a bit per table
  Acc<T> scale;

  explicit Problem(const Attention& x)
      : q(rows_of<T>(*x.q)),
        k(rows_of<T>(*x.k)),
        v(rows_of<T>(*x.v)),
        index(x.index.view),
        rel(x.rel ? x.rel->view : IndexView{}),
        bias(x.bias),
        heads(x.heads()),
        channels(x.channels()),
        axes(x.axes),
        table_rows(x.table_rows()),
        lanes(std::max(kMinLanes, lanes_for(channels / kSumWidth<T>))),
        tiles(static_cast<int>(ceil_div(channels, lanes * kSumWidth<T>))),
        has_biases(x.bias || x.tables[kTableBias]),
        scale(static_cast<Acc<T>>(x.scale)) {
    for (int t = 0; t < kTables; ++t) {
      tables[t] = Scalars<T>(x.tables[t]);
      given |= x.tables[t].has_value() << t;
    }
    if (x.k->size(0) == 0) k = v = q;  // Absent edges read row 0, and ignore it.
  }
};

struct Sweep {
  const Segment *rows, *pieces;
  int team;  // lanes per row
  uint32_t row_tasks, tasks;
  int parts;   // heads times tiles
  int shares;  // blocks per part

  template <typename T, typename Kernel>
  Sweep(const Launcher& launch, const Problem<T>& problem, const Segments& list, Kernel kernel,
        int threads, size_t shared_bytes)
      : rows(input_data<Segment>(list.list)),
        pieces(rows + list.rows),
        team(problem.lanes),
        parts(problem.heads * problem.tiles) {
    // The fewest waves of blocks that keep nine tenths of the GPU busy.
    const int64_t resident = launch.resident_blocks(kernel, threads, shared_bytes);
    int64_t slots = resident;
    while (slots < 4 * resident && slots / parts * parts * 10 < slots * 9) slots += resident;

    // Small teams share the fixed cost of a task, but long or few rows need larger ones.
    const int64_t processors = launch.attribute(cudaDevAttrMultiProcessorCount);
    while (team < kWarp && (list.edges > list.rows * team * kMostBatches ||
                            list.rows * team * parts < processors * kLanesPerProcessor)) {
      team *= 2;
    }
    row_tasks = static_cast<uint32_t>(list.rows * team / kWarp);
    tasks = static_cast<uint32_t>(row_tasks + list.pieces);
    const int64_t useful = std::max(ceil_div(row_tasks, threads / kWarp), list.pieces);
    shares = static_cast<int>(std::max<int64_t>(std::min(slots / parts, useful), 1));
  }

  int64_t blocks() const { return int64_t{parts} * shares; }

 private:
  static constexpr int kMostBatches = 8, kLanesPerProcessor = 4096;
};

// Where a thread stands in the layout. Loads need no branch: a thread beyond the last channel
// repeats that channel's pack, and an absent row or edge reads row 0.
struct Place {
  int lanes, member;
  int head, tile, share;
  bool active;         // whether its channels are its own
  int column, offset;  // of its channels, in a head and in a row

  template <typename T, typename Tables>
  __device__ __forceinline__ Place(const Problem<T>& problem, const Sweep& sweep,
                                   std::type_identity<Tables>)
      : lanes(Tables::kComplete ? kMinLanes : problem.lanes),
        member(threadIdx.x & (lanes - 1)),
        head(blockIdx.x % problem.heads),
        tile(Tables::kAnyWidth ? blockIdx.x % sweep.parts / problem.heads : 0),
        share(blockIdx.x / sweep.parts),
        active(Tables::kComplete || (tile * lanes + member) * kSumWidth<T> < problem.channels),
        column(active ? (tile * lanes + member) * kSumWidth<T> : problem.channels - kSumWidth<T>),
        offset(head * problem.channels + column) {}

  // The same in every lane, in a way that the compiler can see, and so use uniform registers.
  __device__ __forceinline__ static int warp() {
    return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  }

  // The thread's channels of a row that it reads once.
  template <typename T>
  __device__ __forceinline__ Pack<T, kSumWidth<T>> read(Rows<T> rows, int row) const {
    const T* const source = rows.data + add_product(uint32_t(offset), max(row, 0), rows.stride);
    return load<kSumWidth<T>, Reuse::once>(source);
  }

  // The value of the lane whose edge this group takes in a step.
  template <typename X>
  __device__ __forceinline__ X of_step(X value, int step) const {
    return __shfl_sync(kAllLanes, value, step, lanes);
  }

  template <typename A, int V>
  __device__ __forceinline__ Pack<A, V> sum_group(Pack<A, V> shares) const {
    shares = add_across_lanes(shares, 1, kMinLanes);
    if (lanes == kMinLanes) return shares;
#pragma unroll
    for (int bit = kMinLanes; bit < kWarp; bit *= 2) {
      if (bit == kMinLanes || bit < lanes) shares = add_across_lanes(shares, bit, 2 * bit);
    }
    return shares;
  }
};

// A team's segment, in a warp's task.
struct Task : Segment {
  int target;   // for RowWriter
  int team;     // its lanes, and so the edges of a batch
  int groups;   // and so the edges of a step
  int slot;     // which edge of a batch this lane loads
  int longest;  // the most edges in any segment of the task
  bool writes;  // whether this thread stores results, once the team's groups have merged
};

// A warp's way through the tasks. A block takes consecutive rows, which often share keys, but
// consecutive pieces go to different blocks.
class Cursor {
 public:
  static constexpr uint32_t kNoQuota = UINT32_MAX;

  __device__ Cursor(const Sweep& sweep, const Place& place)
      : position_(place.share * (blockDim.x / kWarp) + Place::warp()) {
    if (position_ >= sweep.row_tasks) position_ = first_piece(sweep, place);
  }

  __device__ __forceinline__ bool done(const Sweep& sweep) const {
    return position_ >= sweep.tasks;
  }

  // Calls f(task) until the tasks run out or have had room for `quota` edges, and returns that
  // room. With a quota of 1 it takes a single batch.
  template <typename F>
  __device__ __forceinline__ uint32_t run(const Sweep& sweep, const Place& place, uint32_t quota,
                                          F f) {
    uint32_t edges = 0;
    while (!done(sweep) && edges < quota) {
      Task task = take(sweep, place);
      if (quota == 1) task.longest = min(task.longest, task.team);
      if (__any_sync(kAllLanes, task.row >= 0)) f(task);
      if (quota != kNoQuota) edges += task.longest * kWarp >> __popc(task.team - 1);
    }
    return edges;
  }

 private:
  __device__ static uint32_t first_piece(const Sweep& sweep, const Place& place) {
    return sweep.row_tasks + Place::warp() * sweep.shares + place.share;
  }

  __device__ __forceinline__ Task take(const Sweep& sweep, const Place& place) {
    const bool whole = position_ < sweep.row_tasks;
    const int team = whole ? sweep.team : kWarp, lane = threadIdx.x % kWarp;
    const int team_bits = __popc(team - 1), lane_bits = __popc(place.lanes - 1);
    const uint32_t piece = position_ - sweep.row_tasks;
    const Segment* const segment =
        whole ? sweep.rows + ((position_ << (5 - team_bits)) + (lane >> team_bits))
              : sweep.pieces + piece;
    Task task = {same_bits<Segment>(__ldg(reinterpret_cast<const uint4*>(segment)))};
    task.target = whole ? task.row : ~piece;
    task.team = team;
    task.groups = team >> lane_bits;
    task.slot = place.member * task.groups + ((lane & (team - 1)) >> lane_bits);
    task.longest = warp_max(task.count);
    task.writes = (lane & (team - 1)) < place.lanes && place.active && task.row >= 0;

    position_ += sweep.shares * (blockDim.x / kWarp);
    if (whole && position_ >= sweep.row_tasks) position_ = first_piece(sweep, place);
    return task;
  }

  __device__ __forceinline__ static int warp_max(int value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(kAllLanes, value);
#else
    return reduce_lanes(value, kMinLanes, kWarp, [](int a, int b) { return max(a, b); });
#endif
  }

  uint32_t position_;
};

// Calls f(axis, row) with an edge's table row on each axis, and returns whether they are all valid.
// It never calls f with one that is not.
template <int kMostAxes = kMaxAttentionAxes, typename F>
__device__ __forceinline__ bool for_table_rows(const IndexView& rel, uint32_t axes, uint64_t edge,
                                               F f) {
  constexpr int kInFlight = 3;
  const uint32_t length = rel.limit;
#pragma unroll 1
  for (int first = 0; first < (kMostAxes <= kInFlight ? 1 : axes); first += kInFlight) {
    uint32_t bins[kInFlight] = {}, largest = 0;
    rel.visit([&]<typename I>(const I* all) {
      std::make_unsigned_t<I> values[kInFlight] = {};
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (u == 0 || first + u < axes) values[u] = __ldg(all + edge * axes + first + u);
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        bins[u] = values[u];
        largest = max(largest, uint64_t{values[u]} >> 32 ? UINT32_MAX : bins[u]);
      }
    });
    if (largest >= length) return false;
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (u == 0 || first + u < axes) f(first + u, (first + u) * length + bins[u]);
    }
  }
  return true;
}

// The edge that a lane loads for its batch.
template <typename A>
struct OwnEdge {
  int point = -1;  // at its other end; -1 if there is none
  A bias = 0;      // the part of the logit that has no channels

  // A thread's share of the logit of a step's edge, with the bias if the edge is its own.
  __device__ __forceinline__ A with_bias(const Place& place, int step, A share) const {
    return place.member == step ? share + bias : share;
  }
};

// Loads `points[position]`, and gives `tables` the rows of `edge`. The whole warp must call it.
// An edge with a bad value reads as absent, and clears `valid`.
template <typename T, typename Tables>
__device__ __forceinline__ OwnEdge<Acc<T>> load_edge(const Problem<T>& problem, const Place& place,
                                                     Tables& tables, const IndexView& points,
                                                     uint64_t position, uint64_t edge, bool used,
                                                     int& valid) {
  OwnEdge<Acc<T>> own;
  tables.sync();
  if (used) {
    // In words, since widening a value would wait for it before the loads of rel begin.
    const bool wide = points.width == 8;
    const int* const words = static_cast<const int*>(points.data) + (position << wide);
    const int point = __ldg(words), high = wide ? __ldg(words + 1) : 0;
    Acc<T> bias = 0;
    bool good = true;
    if (problem.has_biases) {
      if (problem.bias) bias = problem.bias[edge * problem.heads + place.head];
      if (const Scalars<T> table = problem.tables[kTableBias]) {
        good = for_table_rows(problem.rel, problem.axes, edge, [&](int, int row) {
          bias += table[add_product(place.head, row, problem.heads)];
        });
      }
    }
    good &= tables.note_rows(edge);
    good &= uint32_t(point) + 1 <= uint32_t(points.limit) & (!wide | high == point >> 31);
    if (!good) valid = false;
    own = {good ? point : -1, bias};
  }
  tables.sync();
  return own;
}

// Asks for the later batches of a segment's indices, while the first is in use.
template <typename T>
__device__ __forceinline__ void prefetch_edges(const Problem<T>& problem, const Task& task) {
  const int ahead = task.team + task.slot * 4;
  if (ahead >= task.count) return;
  const auto prefetch = [&](const IndexView& view, uint32_t per_edge) {
    const uint64_t offset = (task.begin + ahead) * uint64_t{per_edge * view.width};
    asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const char*>(view.data) + offset));
  };
  prefetch(problem.index, 1);
  if (problem.axes) prefetch(problem.rel, problem.axes);
}

// Calls f(step, point, a[point], b[point]) for the steps of the batch that begins at edge `start`.
// The whole warp calls f.
template <int kInFlight, typename T, int V, typename F>
__device__ __forceinline__ void for_steps(const Place& place, const Task& task, int start,
                                          int own_point, const Column<T, V>& a,
                                          const Column<T, V>& b, F f) {
  static_assert(kMinLanes % kInFlight == 0);
  const int count = min(task.longest - start, task.team);
#pragma unroll 1
  for (int first = 0; first * task.groups < count; first += kInFlight) {
    int points[kInFlight];
    Pack<T, V> as[kInFlight], bs[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      points[u] = place.of_step(own_point, first + u);
      as[u] = a[max(points[u], 0)];
      bs[u] = b[max(points[u], 0)];
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (u > 0 && (first + u) * task.groups >= count) break;
      f(first + u, points[u], widen(as[u]), widen(bs[u]));
    }
  }
}

}  // namespace pointattn
