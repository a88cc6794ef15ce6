// Registration. Each family's ops.cpp is compiled twice: into the CPU library, where it also
// defines the schemas, and with POINTATTN_CUDA into the CUDA library.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

#include "core/runtime.h"
#include "core/tensor.h"

namespace pointattn {

template <Target target>
using TargetTag = std::integral_constant<Target, target>;

// Calls f with the tag of the kernels that this library runs on this machine.
template <typename F>
auto on_target(F f) {
#ifdef POINTATTN_CUDA
  return f(TargetTag<Target::cuda>{});
#else
  if constexpr (kIsBuilt<Target::avx512>) {
    if (cpu_target() == Target::avx512) return f(TargetTag<Target::avx512>{});
  }
  if constexpr (kIsBuilt<Target::avx2>) {
    if (cpu_target() == Target::avx2) return f(TargetTag<Target::avx2>{});
  }
  if constexpr (kIsBuilt<Target::portable>) {
    if (cpu_target() == Target::portable) return f(TargetTag<Target::portable>{});
  }
  __builtin_unreachable();  // cpu_target() gives only what is built.
#endif
}

struct Operator {
  std::string schema;
  void (*boxed)(StableIValue*, uint64_t, uint64_t);

  std::string name() const { return schema.substr(0, schema.find('(')); }
};

}  // namespace pointattn

#define POINTATTN_IMPLEMENT(device, operators)                            \
  STABLE_TORCH_LIBRARY_IMPL(torch_pointattn, device, m) {                 \
    for (const auto& op : operators) m.impl(op.name().c_str(), op.boxed); \
  }

#ifdef POINTATTN_CUDA
#define POINTATTN_REGISTER(operators) POINTATTN_IMPLEMENT(CUDA, operators)
#else
#define POINTATTN_REGISTER(operators)                          \
  STABLE_TORCH_LIBRARY_FRAGMENT(torch_pointattn, m) {          \
    for (const auto& op : operators) m.def(op.schema.c_str()); \
  }                                                            \
  POINTATTN_IMPLEMENT(CPU, operators)
#endif
