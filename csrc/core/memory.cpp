#include "core/memory.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

namespace pointattn {
namespace {

// Below this a look at the system would take a share of the call's time.
constexpr double kCountedBytes = 256 << 20;

thread_local std::optional<double> budget;

// The number on the line of a file that begins with `key`, or without a key its first word.
std::optional<int64_t> read_number(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    int64_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) {
      return number;
    }
  }
  return std::nullopt;
}

// What the tightest limit leaves, of a control group and those above it.
int64_t free_in_group(const std::string& mount, std::string group, const char* limit_file,
                      const char* used_key) {
  int64_t free = INT64_MAX;
  for (;; group.erase(group.rfind('/'))) {
    if (const auto limit = read_number(mount + group + limit_file)) {
      const auto used = read_number(mount + group + "/memory.stat", used_key);
      free = std::min(free, *limit - used.value_or(0));
    }
    if (!group.starts_with('/')) return free;
  }
}

}  // namespace

int64_t free_host_bytes() {
  const auto system = [](const char* key) {
    return read_number("/proc/meminfo", key).value_or(0) * 1024;
  };
  const int64_t total = system("MemTotal:");
  if (total == 0) return INT64_MAX;
  int64_t free = total - system("AnonPages:") - system("Shmem:");
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::string group = line.substr(line.find(':', line.find(':') + 1) + 1);
    if (line.starts_with("0::")) {
      free = std::min(free, free_in_group("/sys/fs/cgroup", group, "/memory.max", "anon "));
    } else if (line.find(":memory:") != std::string::npos) {
      free = std::min(free, free_in_group("/sys/fs/cgroup/memory", group, "/memory.limit_in_bytes",
                                          "total_rss "));
    }
  }
  return free + system("SwapFree:");
}

void begin_host_budget() {
  budget.reset();
}

bool fits_host_budget(double bytes) {
  if (bytes < kCountedBytes) return true;
  budget = (budget ? *budget : static_cast<double>(free_host_bytes())) - bytes;
  return *budget >= 0;
}

}  // namespace pointattn
