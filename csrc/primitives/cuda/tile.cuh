// The layout shared by the kernels that walk a list of edges.
//
// Block:  a tile of consecutive edges, and a range of columns.
// Team:   the threads of one threadIdx.y. It takes edges kBatch at a time, for loads in flight.
// Thread: one pack of columns.
// Shared: the tile's indices, checked and narrowed to int32 once.
#pragma once

#include <numeric>

#include "primitives/cuda/pack.cuh"

namespace pointattn {

// Small blocks overlap one's staging with another's work best.
constexpr int kTileThreads = 128;
constexpr int kBatch = 4;
using Batch = Pack<int, kBatch>;

// Edges per launch. It lets kernels count edges in 32 bits, and bounds the memory for sorting.
constexpr int64_t kSlab = 1 << 26;

template <typename F>
void for_slabs(int64_t num_edges, F f) {
  for (int64_t base = 0; base < num_edges; base += kSlab) {
    f(base, static_cast<int>(std::min(kSlab, num_edges - base)));
  }
}

struct Tiling {
  int64_t base;      // the slab's first edge
  int count;         // the slab's edges
  int lanes, teams;  // the block's shape
  int run;           // edges per team
  int arrays;        // staged values per edge
  int tiles, column_tiles;

  // `packs` columns are covered by teams whose size is a multiple of `group`, in blocks of at most
  // `threads`.
  Tiling(int64_t base, int count, int64_t packs, int group, int threads, int run, int arrays)
      : base(base), count(count), run(run), arrays(arrays) {
    constexpr int kMaxTeams = 64, kMaxStaged = 8192;
    column_tiles = static_cast<int>(ceil_div(packs, kWarp));
    lanes = static_cast<int>(ceil_div(ceil_div(packs, column_tiles), group) * group);
    teams = std::min({threads / lanes, kMaxTeams, kMaxStaged / std::max(run * arrays, 1)});
    const int fills_warps = kWarp / std::gcd(lanes, kWarp);
    if (teams > fills_warps) teams -= teams % fills_warps;
    tiles = static_cast<int>(ceil_div(count, size()));
  }

  POINTATTN_HOST_DEVICE int size() const { return teams * run; }

  template <typename Kernel, typename... Arguments>
  void launch(const Launcher& launcher, Kernel kernel, const Arguments&... arguments) const {
    launcher(kernel, int64_t{tiles} * column_tiles, dim3(lanes, teams),
             size() * arrays * sizeof(int), *this, arguments...);
  }
};

// One block's share of a Tiling.
class Tile {
 public:
  __device__ explicit Tile(const Tiling& tiling)
      : base(tiling.base),
        size(tiling.size()),
        first(blockIdx.x % tiling.tiles * size),
        used(min(size, tiling.count - first)),
        pack(blockIdx.x / tiling.tiles * blockDim.x + threadIdx.x) {}

  const int64_t base;
  const int size, first, used;
  const int pack;  // this thread's; it may lie beyond the row

  __device__ int* array(int number) const {
    extern __shared__ Batch staged_batches[];
    return reinterpret_cast<int*>(staged_batches) + number * size;
  }

  __device__ Batch batch(int number, int slot) const {
    return *reinterpret_cast<const Batch*>(array(number) + slot);
  }

  // Fills an array with convert(values[position(slot)]), and its unused slots with `padding`.
  // A slot belongs to the same thread in every call, so `position` may read earlier arrays.
  template <typename I, typename Position, typename Convert>
  __device__ __forceinline__ void fill(int number, const I* values, Position position,
                                       Convert convert, int padding) const {
    constexpr int kInFlight = 3;
    const int threads = blockDim.x * blockDim.y;
    int* const staged = array(number);
#pragma unroll 1
    for (int start = thread(); start < size; start += kInFlight * threads) {
      I loaded[kInFlight] = {};
#pragma unroll
      for (int u = 0, slot = start; u < kInFlight; ++u, slot += threads) {
        if (slot < used) loaded[u] = __ldcs(values + static_cast<uint32_t>(position(slot)));
      }
#pragma unroll
      for (int u = 0, slot = start; u < kInFlight; ++u, slot += threads) {
        if (slot < size) staged[slot] = slot < used ? convert(loaded[u]) : padding;
      }
    }
  }

  // Fills an array with index[origin + position(slot)] + offset, having checked the value.
  // Unused slots, and bad values until the assertion strikes, hold `padding`.
  template <typename Position>
  __device__ __forceinline__ void stage(int number, const IndexView& index, int64_t origin,
                                        Position position, int offset = 0, int padding = -1) const {
    bool valid = true;
    const auto convert = [&](int64_t value) {
      valid &= index.allows(value);
      return index.allows(value) ? static_cast<int>(value) + offset : padding;
    };
    index.visit([&](auto* values) { fill(number, values + origin, position, convert, padding); });
    assert_valid_index(valid);
  }

  // Fills an array with the tile's stretch of an index whose slab begins at `origin`.
  __device__ __forceinline__ void stage(int number, const IndexView& index, int64_t origin) const {
    stage(number, index, origin + first, [](int slot) { return slot; });
  }

  __device__ int thread() const { return threadIdx.y * blockDim.x + threadIdx.x; }
};

}  // namespace pointattn
