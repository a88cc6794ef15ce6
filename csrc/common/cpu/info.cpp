#include <exception>

#include "common/memory.h"
#include "common/runtime.h"

// The name of the instruction set in use, or null if TORCH_POINTATTN_CPU names none.
extern "C" __attribute__((visibility("default"))) const char* torch_pointattn_cpu_target() {
  const char* const names[] = {"portable", "avx2", "avx512"};
  try {
    return names[static_cast<int>(pointattn::cpu_target())];
  } catch (const std::exception&) {
    return nullptr;
  }
}

extern "C" __attribute__((visibility("default"))) int64_t torch_pointattn_free_host_bytes() {
  return pointattn::free_host_bytes();
}
