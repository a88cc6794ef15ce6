// The names in an error. An adapter or a composite calls our operators on its own behalf, so when a
// check fails, the Python code that made the call is asked for its names.
#pragma once

#include <ostream>
#include <string>

namespace pointattn {

// Writes the caller's name for an argument into `answer`, or for null the caller's own. It leaves
// `answer` as it is where there is no other name.
using Namer = void (*)(const char* argument, char* answer, size_t size);
void set_namer(Namer namer);

std::string caller_of(const char* op);

// An argument, or two that are joined by "and".
class Name {
 public:
  Name(const char* name = nullptr, const char* other = nullptr) : name_(name), other_(other) {}

  explicit operator bool() const { return name_; }
  friend std::ostream& operator<<(std::ostream& stream, const Name& name);

 private:
  const char *name_, *other_;
};

}  // namespace pointattn
