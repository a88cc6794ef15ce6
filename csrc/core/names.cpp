#include "core/names.h"

#include <atomic>

namespace pointattn {
namespace {

std::atomic<Namer> namer = nullptr;

std::string ask(const char* argument, const char* own) {
  char answer[128] = "";
  if (const Namer function = namer) function(argument, answer, sizeof(answer));
  return *answer ? answer : own;
}

}  // namespace

void set_namer(Namer function) {
  namer = function;
}

std::string caller_of(const char* op) {
  return ask(nullptr, op);
}

std::ostream& operator<<(std::ostream& stream, const Name& name) {
  stream << ask(name.name_, name.name_);
  return name.other_ ? stream << " and " << ask(name.other_, name.other_) : stream;
}

}  // namespace pointattn
