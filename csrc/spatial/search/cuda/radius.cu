// radius_graph: one walk counts each query's neighbours, and a second one lists them.
// Warp:   one query. It sorts a short row by counting in shared memory, and a long one in its
// place.
//         A row that is cut off is found in passes of 32 instead, from the lowest index on.
// Thread: one point of the current leaf; then every 32nd key of the row.
// Writes: each row has one owner.
#include "spatial/search/cuda/nearest.cuh"

namespace pointattn::spatial::search {
namespace {

constexpr int kShortRow = 256;

template <typename T>
struct Within {
  T limit;
  Rest<T> rest;
  const T* row;  // of the query

  __device__ __forceinline__ bool operator()(Candidate<T> point) const {
    return point.distance <= limit && rest.complete(point.distance, point.index, row) <= limit;
  }
};

__device__ __forceinline__ void sort_by_counting(const int* keys, int size, int* sorted) {
  for (int i = lane_index(); i < size; i += kWarp) {
    int rank = 0;
    for (int j = 0, key = keys[i]; j < size; ++j) rank += keys[j] < key;
    sorted[rank] = keys[i];
  }
}

// A bitonic network whose comparisons all ascend, so that those beyond the end can be left out.
__device__ __forceinline__ void sort_in_place(int* keys, unsigned size) {
  for (unsigned half = 1; half < size; half *= 2) {
    for (unsigned bit = half; bit > 0; bit /= 2) {
      for (unsigned i = lane_index(); i < size; i += kWarp) {
        const unsigned other = i ^ (bit == half ? 2 * half - 1 : bit);
        if (other < i || other >= size) continue;
        const int a = keys[i], b = keys[other];
        if (b < a) keys[i] = b, keys[other] = a;
      }
      __syncwarp();
    }
  }
}

// Without `index` it writes each row's length after its place in `ptr`.
template <typename T>
__global__ void __launch_bounds__(kThreads, 4)
    radius_kernel(Forest<T> forest, Rest<T> rest, Clouds<T> queries, T limit, int most,
                  int64_t* ptr, int* index) {
  __shared__ int short_rows[kThreads / kWarp][kShortRow];
  const int64_t i = global_thread() / kWarp;
  if (i >= queries.num_points) return;
  const Point<T> query = queries.xyz ? queries[i] : forest.points[i];
  const Tree tree(forest.levels, queries.cloud_of(i));
  const Within<T> within{limit, rest, queries.rest[query.index]};
  const int size = index ? ptr[query.index + 1] - ptr[query.index] : 0;
  int* const row = index ? index + ptr[query.index] : nullptr;
  if (index && size == most) {
    const Candidate<T> none{0, kNobody};
    Candidate<T> passed{-1, 0};
    for (int64_t first = 0; first < size; first += kWarp) {
      const int last_lane = static_cast<int>(lesser<int64_t>(size - first, kWarp)) - 1;
      NearestSearch<T, ByIndex<T, Within<T>>> lowest{forest,    tree, query, passed,
                                                     last_lane, none, none,  {limit, within}};
      walk(tree, lowest);
      passed = lowest.bound;
      if (lane_index() <= last_lane) row[first + lane_index()] = lowest.own.index;
    }
    return;
  }
  int* const list = index && size <= kShortRow ? short_rows[threadIdx.x / kWarp] : row;
  Census<T, Within<T>> census{forest, tree, query, limit, within, index ? size : most, list};
  walk(tree, census);
  __syncwarp();
  if (!index) {
    if (lane_index() == 0) ptr[query.index + 1] = min(census.hits, most);
  } else if (size <= kShortRow) {
    sort_by_counting(short_rows[threadIdx.x / kWarp], size, row);
  } else {
    sort_in_place(row, size);
  }
}

}  // namespace

template <>
std::tuple<Tensor, Tensor> Kernels<Target::cuda>::radius_graph(const Points& points,
                                                               const std::optional<Points>& queries,
                                                               double limit, int most) {
  return dispatch_coordinates(points.xyz, [&]<typename T>() {
    CudaDevice device(points.xyz);
    const Clouds<T> sources = checked_clouds<T>(device, points);
    const Clouds<T> asking = query_clouds<T>(device, queries, sources);
    const Forest<T> forest = plant_forest(device, sources);
    const Tensor boundaries = device.boundaries(asking.num_points);
    int64_t* const ptr = output_data<int64_t>(boundaries);
    const auto search = [&](int* index) {
      device.launch(radius_kernel<T>, ceil_div(asking.num_points, kThreads / kWarp), kThreads, 0,
                    forest, sources.rest, asking, static_cast<T>(limit), most, ptr, index);
    };
    device.launch.zero(boundaries);
    search(nullptr);
    device.running_sum(ptr, boundaries.numel());
    const Tensor index = device.indices({device.read(ptr + asking.num_points)});
    if (index.numel() > 0) search(output_data<int>(index));
    return std::tuple{boundaries, index};
  });
}

}  // namespace pointattn::spatial::search
