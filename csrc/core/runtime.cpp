#include "core/runtime.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

namespace pointattn {
namespace {

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

Target best_cpu_target() {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx2) return avx512 ? Target::avx512 : Target::avx2;
#endif
  return Target::portable;
}

Target choose_cpu_target() {
  const std::string_view cap = environment("TORCH_POINTATTN_CPU");
  bool is_allowed = cap.empty();
  for (const Target target : {Target::avx512, Target::avx2, Target::portable}) {
    is_allowed |= cap == name_of(target);
    const bool is_built = POINTATTN_CPU_TARGETS >> static_cast<int>(target) & 1;
    if (is_allowed && is_built && target <= best_cpu_target()) return target;
  }
  throw std::runtime_error("torch_pointattn: no kernels suit this CPU and TORCH_POINTATTN_CPU");
}

}  // namespace

const char* name_of(Target target) {
  constexpr const char* kNames[] = {"portable", "avx2", "avx512", "cuda"};
  return kNames[static_cast<int>(target)];
}

Target cpu_target() {
  static const Target target = choose_cpu_target();
  return target;
}

// The stable ABI has no reader for this flag. An operator argument would be lost on direct calls
// and frozen into exported programs, so we look up at::globalContext().deterministicAlgorithms()
// by name. A PyTorch without these symbols gets the deterministic kernels at all times.
bool deterministic_algorithms() {
  static const auto context = reinterpret_cast<void* (*)()>(
      find_torch_symbol("libtorch_cpu.so", "_ZN2at13globalContextEv"));
  static const auto flag = reinterpret_cast<bool (*)(const void*)>(
      find_torch_symbol("libtorch_cpu.so", "_ZNK2at7Context23deterministicAlgorithmsEv"));
  return !context || !flag || flag(context());
}

bool host_checks_requested() {
  const std::string_view value = environment("TORCH_POINTATTN_CHECK");
  return !value.empty() && value != "0";
}

void* find_torch_symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle ? dlsym(handle, name) : nullptr;
}

}  // namespace pointattn
