#include "core/choices.h"

#include <atomic>

namespace pointattn {
namespace {

std::atomic<Watcher> watcher = nullptr;

bool ask(const char* kernel, bool has_run) {
  const Watcher function = watcher;
  return !function || function(kernel, has_run);
}

}  // namespace

void set_watcher(Watcher function) {
  watcher = function;
}

bool is_watched() {
  return watcher;
}

bool may_choose(const char* kernel) {
  return ask(kernel, false);
}

void note_choice(const char* kernel) {
  ask(kernel, true);
}

}  // namespace pointattn
