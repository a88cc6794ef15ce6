// The layout shared by the attention kernels, which sweep over a graph's segments.
//
// Block:  one part, which is a head or a tile of a wide head's channels, and one of several
//         interleaved shares of the segments. Blocks stay for the whole sweep and move through the
//         rows together, which keeps the keys of the current cloud in L2.
// Warp:   one task at a time: a few rows of about equal length, or one piece of a long row.
// Team:   the lanes that share a segment. In each batch of its edges, every lane loads one.
// Group:  the lanes of a team that cover the part. In step s it takes the edge of its lane s.
// Thread: one pack of channels.
#pragma once

#include "attention/cuda/view.cuh"
#include "attention/graph/cuda/segments.cuh"

namespace pointattn::attention::graph {

constexpr int kMinLanes = 4;

template <typename T>
struct GraphView : View<T> {
  IndexView index, rel;
  int lanes, tiles;  // the size of a group, and how many groups would cover a head
  bool has_biases;

  explicit GraphView(const GraphParams& x)
      : View<T>(x),
        index(x.index.view),
        rel(x.rel ? x.rel->view : IndexView{}),
        lanes(std::max(kMinLanes, lanes_for(x.channels() / kSumWidth<T>))),
        tiles(static_cast<int>(ceil_div(x.channels(), lanes * kSumWidth<T>))),
        has_biases(x.terms.bias || x.terms.tables[kTableBias]) {
    // Absent edges read row 0, and ignore it.
    if (x.keys.k->size(0) == 0) this->keys = {this->queries.q, this->queries.q};
  }
};

// A launch of a sweep's kernel.
struct Sweep {
  const Segment *rows, *pieces;
  int team;   // lanes per row
  int chain;  // consecutive row tasks that a warp takes
  uint32_t row_tasks, tasks;
  int parts, shares;
  int skipped_bits = 0;  // it takes one task in 2^skipped_bits

  // Whether parts run one after another, so that L2 need hold only one. That pays where a part's
  // channels fill whole cache lines, and no tables make the indices large.
  bool in_turns;

  // A warp is to take at least `chained_rows` consecutive rows, a power of two.
  template <typename T, typename Kernel>
  Sweep(const Launcher& launch, const GraphView<T>& view, const Segments& list, Kernel kernel,
        int threads, size_t shared_bytes, int chained_rows = 1)
      : rows(input_data<Segment>(list.list)),
        pieces(rows + list.rows),
        team(view.lanes),
        parts(view.heads * view.tiles),
        in_turns(view.lanes > kMinLanes && view.given == 0) {
    // Small teams share the fixed cost of a task, but long or few rows need larger ones.
    constexpr int kMostBatches = 8, kLanesPerProcessor = 4096;
    const int64_t processors = launch.attribute(cudaDevAttrMultiProcessorCount);
    while (team < kWarp && (list.edges > list.rows * team * kMostBatches ||
                            list.rows * team * parts < processors * kLanesPerProcessor)) {
      team *= 2;
    }
    chain = std::max(chained_rows * team / kWarp, 1);
    row_tasks = static_cast<uint32_t>(list.rows * team / kWarp);
    tasks = static_cast<uint32_t>(row_tasks + list.pieces);

    // The fewest waves of blocks that keep nine tenths of the GPU busy.
    const int64_t resident = launch.resident_blocks(kernel, threads, shared_bytes);
    int64_t slots = in_turns ? resident * parts : resident;
    while (slots < 4 * resident && slots / parts * parts * 10 < slots * 9) slots += resident;
    const int64_t useful = std::max(ceil_div(row_tasks, chain * threads / kWarp), list.pieces);
    shares = static_cast<int>(std::max<int64_t>(std::min(slots / parts, useful), 1));
  }

  // A random 32nd of the tasks, or up to a quarter of a small graph. They are cut shorter, as they
  // are too few to hide each other's latency.
  Sweep sample(const Segments& list) const {
    constexpr int kFewestEdges = 1 << 14, kShorter = 4;
    Sweep sample = *this;
    const int bits = std::clamp<int>(std::bit_width<uint64_t>(list.edges / kFewestEdges / 2), 2, 5);
    sample.skipped_bits = bits;
    sample.team = std::min(kShorter * team, kWarp);
    sample.row_tasks = static_cast<uint32_t>(list.rows * sample.team / kWarp >> bits);
    sample.tasks = static_cast<uint32_t>(sample.row_tasks + (list.pieces >> bits));
    return sample;
  }

  int64_t blocks() const { return int64_t{parts} * shares; }
  __device__ int part() const { return in_turns ? blockIdx.x / shares : blockIdx.x % parts; }
  __device__ int share() const { return in_turns ? blockIdx.x % shares : blockIdx.x / parts; }
};

// Where a thread stands in the layout. Loads need no branch: a thread beyond the last channel
// repeats that channel's pack, and an absent row or edge reads row 0.
struct Place {
  int lanes, member;  // the size of its group, and its place in there
  int head, tile, share;
  bool active;         // whether its channels are its own
  int column, offset;  // of its channels, in a head and in a row

  template <typename T, typename Tables>
  __device__ __forceinline__ Place(const GraphView<T>& view, const Sweep& sweep,
                                   std::type_identity<Tables>)
      : lanes(Tables::kLanes ? Tables::kLanes : view.lanes),
        member(threadIdx.x & (lanes - 1)),
        head(sweep.part() % view.heads),
        tile(Tables::kAnyWidth ? sweep.part() / view.heads : 0),
        share(sweep.share()),
        active((Tables::kLanes && !Tables::kAnyWidth) ||
               (tile * lanes + member) * kSumWidth<T> < view.channels),
        column(active ? (tile * lanes + member) * kSumWidth<T> : view.channels - kSumWidth<T>),
        offset(head * view.channels + column) {}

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
      : position_((place.share * (blockDim.x / kWarp) + Place::warp()) * sweep.chain) {
    if (position_ >= sweep.row_tasks) position_ = first_piece(sweep, place);
  }

  __device__ __forceinline__ bool done(const Sweep& sweep) const {
    return position_ >= sweep.tasks;
  }

  // Calls f(task) until the tasks run out or have had room for `quota` edges.
  template <typename F>
  __device__ __forceinline__ void run(const Sweep& sweep, const Place& place, uint32_t quota, F f) {
    uint32_t edges = 0;
    while (!done(sweep) && edges < quota) {
      const Task task = take(sweep, place, quota != kNoQuota);
      if (__any_sync(kAllLanes, task.row >= 0)) f(task);
      if (quota != kNoQuota) edges += task.longest * kWarp >> __popc(task.team - 1);
    }
  }

 private:
  static constexpr int kWarpBits = 5;

  __device__ static uint32_t first_piece(const Sweep& sweep, const Place& place) {
    return sweep.row_tasks + Place::warp() * sweep.shares + place.share;
  }

  __device__ __forceinline__ Task take(const Sweep& sweep, const Place& place, bool may_skip) {
    const bool whole = position_ < sweep.row_tasks;
    const int team = whole ? sweep.team : kWarp, lane = threadIdx.x % kWarp;
    const int team_bits = __popc(team - 1), lane_bits = __popc(place.lanes - 1);
    uint32_t piece = whole ? position_ : position_ - sweep.row_tasks;  // or the rows' task
    if (may_skip) piece = __funnelshift_l((position_ + 1) * 0x9e3779b1u, piece, sweep.skipped_bits);
    const uint32_t row = (piece << (kWarpBits - team_bits)) + (lane >> team_bits);
    const Segment* const segment = whole ? sweep.rows + row : sweep.pieces + piece;
    Task task = {same_bits<Segment>(__ldg(reinterpret_cast<const uint4*>(segment)))};
    task.target = whole ? task.row : ~piece;
    task.team = team;
    task.groups = team >> lane_bits;
    task.slot = place.member * task.groups + ((lane & (team - 1)) >> lane_bits);
    task.longest = warp_max(task.count);
    task.writes = (lane & (team - 1)) < place.lanes && place.active && task.row >= 0;

    const uint32_t chain = whole ? sweep.chain : 1;
    if (++position_ & (chain - 1)) return task;
    position_ += (sweep.shares * (blockDim.x / kWarp) - 1) * chain;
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

}  // namespace pointattn::attention::graph
