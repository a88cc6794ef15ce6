#include <map>
#include <stdexcept>

#include "primitives/cuda/warpgroup.cuh"

namespace pointattn {
namespace {

// Found at run time, because the PyTorch that we were built against may have no CUDA.
cudaStream_t current_stream(int device) {
  static const auto get_stream = reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(
      find_torch_symbol("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  if (!get_stream || get_stream(device, &stream) != TORCH_SUCCESS) {
    throw std::runtime_error("torch_pointattn: libtorch_cuda.so did not give the current stream");
  }
  return static_cast<cudaStream_t>(stream);
}

// It is never launched. Its attributes tell the host how it was compiled.
__global__ void __launch_bounds__(kHasWarpgroups<Half> ? 4 * kWarp : kWarp) marker_kernel() {}

}  // namespace

Launcher::Launcher(const Tensor& tensor)
    : device_(tensor.get_device_index()), guard_(device_), stream_(current_stream(device_)) {}

int Launcher::attribute(cudaDeviceAttr name) const {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, name, device_));
  return value;
}

int Launcher::most_shared_bytes() const {
#ifdef POINTATTN_SHARED_BYTES  // A build that imitates a smaller GPU.
  return POINTATTN_SHARED_BYTES;
#else
  return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
#endif
}

// Asking the driver takes as long as a launch, so each thread keeps the answers.
const cudaFuncAttributes& Launcher::compiled() const {
  thread_local std::map<int, cudaFuncAttributes> of_device;
  cudaFuncAttributes& known = of_device[device_];
  if (known.ptxVersion == 0) check_cuda(cudaFuncGetAttributes(&known, marker_kernel));
  return known;
}

bool Launcher::is_capturing() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream_, &status));
  return status != cudaStreamCaptureStatusNone;
}

// A dependent launch needs Hopper. In a CUDA graph it becomes edge data, which came with CUDA 12.3,
// and our runtime also runs on the older drivers of CUDA 12.
bool Launcher::can_start_early() const {
  int driver = 0;
  check_cuda(cudaDriverGetVersion(&driver));
  return architecture() >= 90 && (driver >= 12030 || !is_capturing());
}

void Launcher::copy_to_host(void* target, const void* source, size_t bytes) const {
  if (is_capturing()) {
    throw std::runtime_error(
        "torch_pointattn: this operator waits for the size of its result, so it cannot be captured "
        "in a CUDA graph; call it before the capture");
  }
  check_cuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, stream_));
  check_cuda(cudaStreamSynchronize(stream_));
}

void Launcher::zero(void* memory, size_t bytes) const {
  if (bytes > 0) check_cuda(cudaMemsetAsync(memory, 0, bytes, stream_));
}

void Launcher::zero(const Tensor& tensor) const {
  zero(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size());
}

}  // namespace pointattn
