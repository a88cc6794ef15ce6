// What Python calls through ctypes. Both libraries have these.
#include <exception>

#include "core/choices.h"
#include "core/memory.h"
#include "core/names.h"
#include "core/runtime.h"

#define POINTATTN_EXPORT extern "C" __attribute__((visibility("default")))

// The name of the instruction set in use, or null if there is none that may be used.
POINTATTN_EXPORT const char* torch_pointattn_cpu_target() {
  try {
    return pointattn::name_of(pointattn::cpu_target());
  } catch (const std::exception&) {
    return nullptr;
  }
}

POINTATTN_EXPORT int64_t torch_pointattn_free_host_bytes() {
  return pointattn::free_host_bytes();
}

POINTATTN_EXPORT void torch_pointattn_set_namer(pointattn::Namer namer) {
  pointattn::set_namer(namer);
}

POINTATTN_EXPORT void torch_pointattn_set_watcher(pointattn::Watcher watcher) {
  pointattn::set_watcher(watcher);
}
