// Launching on PyTorch's current stream, and choosing vector widths.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>

#include <bit>

#include "core/cuda/errors.h"
#include "core/runtime.h"
#include "core/tensor.h"

namespace pointattn {

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr unsigned kAllLanes = 0xffffffff;

// Makes a tensor's device current for its lifetime, and launches on that device's current stream.
class Launcher {
 public:
  explicit Launcher(const Tensor& tensor);

  cudaStream_t stream() const { return stream_; }
  int attribute(cudaDeviceAttr name) const;
  int most_shared_bytes() const;

  // What this GPU's code was compiled for, such as 80. It may be older than the GPU.
  int architecture() const { return compiled().ptxVersion; }

  // Whether that code has Hopper's own instructions, as kHasWarpgroups tells its kernels.
  bool has_warpgroups() const { return compiled().maxThreadsPerBlock > kWarp; }

  // Waits for the stream. During a capture it throws instead, and leaves the capture intact.
  void copy_to_host(void* target, const void* source, size_t bytes) const;

  template <typename T>
  T read(const T* value) const {
    T result = {};
    copy_to_host(&result, value, sizeof(T));
    return result;
  }

  void zero(void* memory, size_t bytes) const;
  void zero(const Tensor& tensor) const;

  // Does nothing for zero blocks.
  template <typename... Parameters, typename... Arguments>
  void operator()(void (*kernel)(Parameters...), int64_t blocks, dim3 threads, size_t shared_bytes,
                  const Arguments&... arguments) const {
    if (blocks == 0) return;
    if (blocks > INT32_MAX) check_cuda(cudaErrorInvalidConfiguration);
    allow_shared(kernel, shared_bytes);
    kernel<<<static_cast<unsigned>(blocks), threads, shared_bytes, stream_>>>(arguments...);
    check_cuda(cudaGetLastError());
  }

  // For a kernel that calls wait_for_previous_kernel(). Where it can, it starts beside that one.
  template <typename Parameter>
  void early(void (*kernel)(Parameter), int64_t blocks, dim3 threads, size_t shared_bytes,
             const Parameter& argument) const {
    if (blocks > INT32_MAX) check_cuda(cudaErrorInvalidConfiguration);
    allow_shared(kernel, shared_bytes);
    cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(blocks), threads,  shared_bytes,
                                    stream_,      &overlap, can_start_early()};
    check_cuda(cudaLaunchKernelEx(&config, kernel, argument));
  }

  // For a kernel that synchronises its whole grid, of at most resident_blocks().
  template <typename Parameter>
  void cooperative(void (*kernel)(Parameter), int64_t blocks, dim3 threads,
                   Parameter argument) const {
    if (blocks == 0) return;
    void* arguments[] = {&argument};
    check_cuda(cudaLaunchCooperativeKernel(reinterpret_cast<const void*>(kernel),
                                           static_cast<unsigned>(blocks), threads, arguments, 0,
                                           stream_));
  }

  // How many blocks of a kernel the whole GPU runs at once.
  template <typename Kernel>
  int resident_blocks(Kernel kernel, int threads, size_t shared_bytes) const {
    allow_shared(kernel, shared_bytes);
    int blocks = 0;
    check_cuda(
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
    return blocks * attribute(cudaDevAttrMultiProcessorCount);
  }

 private:
  const cudaFuncAttributes& compiled() const;
  bool is_capturing() const;
  bool can_start_early() const;

  template <typename Kernel>
  void allow_shared(Kernel kernel, size_t shared_bytes) const {
    if (shared_bytes <= 48 << 10) return;
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    most_shared_bytes()));
  }

  int device_;
  torch::stable::accelerator::DeviceGuard guard_;
  cudaStream_t stream_;
};

// Calls a CUB algorithm f(scratch, bytes) for the size of its scratch memory, and again to run it.
template <typename F>
void with_scratch(const Tensor& like, F f) {
  size_t bytes = 0;
  check_cuda(f(nullptr, bytes));
  const Tensor scratch = empty(like, {static_cast<int64_t>(bytes)}, ScalarType::Byte);
  check_cuda(f(scratch.mutable_data_ptr(), bytes));
}

// The lanes, a power of two up to a warp, that cover `items` best.
inline int lanes_for(int64_t items) {
  return static_cast<int>(std::bit_ceil<uint32_t>(std::clamp<int64_t>(items, 1, kWarp)));
}

// Elements of T in the widest load, and in one that widens to 16 bytes of Acc<T>.
template <typename T>
constexpr int kLoadWidth = 16 / sizeof(T);
template <typename T>
constexpr int kSumWidth = 16 / sizeof(Acc<T>);

// Whether each row begins where V elements can be read at once.
template <int V, typename T>
bool is_aligned(Rows<T> rows) {
  return rows.stride % V == 0 && reinterpret_cast<uintptr_t>(rows.data) % (V * sizeof(T)) == 0;
}

// Calls f<V>() if rows of `size` elements can be read V at a time in all of `inputs`, else f<1>().
template <int V, typename F, typename... T>
void dispatch_width(F f, int64_t size, Rows<T>... inputs) {
  if (size % V == 0 && (is_aligned<V>(inputs) && ...)) {
    f.template operator()<V>();
  } else {
    f.template operator()<1>();
  }
}

__device__ __forceinline__ int64_t global_thread() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

// These two go with Launcher::early.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A device-side assertion that NDEBUG does not remove. Other threads run on for a moment, so a
// kernel must also keep a bad value from reaching them.
__device__ __forceinline__ void assert_valid_index(bool valid) {
  if (!valid) {
    __assert_fail("valid index, ptr or xyz; TORCH_POINTATTN_CHECK=1 names the argument and value",
                  __FILE__, __LINE__, "torch_pointattn");
  }
}

}  // namespace pointattn
