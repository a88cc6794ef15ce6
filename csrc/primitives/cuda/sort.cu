#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "primitives/cuda/sort.cuh"

namespace pointattn {
namespace {

__global__ void number_values_kernel(IndexView index, int64_t base, int count, uint32_t* values,
                                     int* order) {
  const int64_t i = global_thread();
  if (i >= count) return;
  const int64_t value = index[base + i];
  assert_valid_index(index.allows(value));
  values[i] = static_cast<uint32_t>(value);
  order[i] = static_cast<int>(i);
}

void sort_pairs(const Launcher& launch, const Tensor& like, cub::DoubleBuffer<uint32_t>& keys,
                cub::DoubleBuffer<int>& values, int count, int low_bit, int high_bit) {
  with_scratch(like, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, values, count, low_bit, high_bit,
                                           launch.stream());
  });
}

}  // namespace

int radix_sort(const Launcher& launch, const Tensor& like, uint32_t* keys, int* values, int count,
               int low_bit, int high_bit) {
  cub::DoubleBuffer both_keys(keys, keys + count);
  cub::DoubleBuffer both_values(values, values + count);
  sort_pairs(launch, like, both_keys, both_values, count, low_bit, high_bit);
  return both_keys.selector * count;
}

SortedIndex sort_index(const Launcher& launch, const Tensor& like, const IndexView& index,
                       int64_t base, int count) {
  const auto vector = [&] { return empty(like, {count}, ScalarType::Int); };
  const SortedIndex buffers[2] = {{vector(), vector()}, {vector(), vector()}};
  cub::DoubleBuffer values(output_data<uint32_t>(buffers[0].values),
                           output_data<uint32_t>(buffers[1].values));
  cub::DoubleBuffer order(output_data<int>(buffers[0].order), output_data<int>(buffers[1].order));
  launch(number_values_kernel, ceil_div(count, kThreads), kThreads, 0, index, base, count,
         values.Current(), order.Current());

  // With this many bits, -1 still differs from every valid value.
  const int bits = std::max<int>(1, std::bit_width<uint64_t>(index.limit));
  sort_pairs(launch, like, values, order, count, 0, bits);
  return {buffers[values.selector].values, buffers[order.selector].order};
}

void exclusive_sum(const Launcher& launch, const Tensor& values) {
  with_scratch(values, [&](void* scratch, size_t& bytes) {
    int* const data = output_data<int>(values);
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, data, data, values.numel(),
                                         launch.stream());
  });
}

}  // namespace pointattn
