// Argument checks, with the same words on every device.
#pragma once

#include <array>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>

#include "core/memory.h"
#include "core/names.h"
#include "core/tensor.h"

namespace pointattn {

// Kernels hold point indices in 32 bits, and all offsets in 64.
constexpr int64_t kMaxCount = INT32_MAX;

// An expected size: a number, or a letter that stands for any.
struct Dim {
  int64_t size = 0;
  const char* letter = nullptr;

  Dim(int64_t size) : size(size) {}
  Dim(const char* letter) : letter(letter) {}
};
using Shape = std::vector<Dim>;

// Any number of rows, called `rows`, of the tensor's own trailing sizes.
Shape rows_like(const char* rows, const Tensor& tensor);

// Whether it is of int8, uint8, int16, int32 or int64.
bool is_integer(const Tensor& tensor);

std::string describe(const Shape& shape);
std::string describe(Sizes sizes);
std::string describe(ScalarType dtype);

// The checks of one call. The lead argument sets the device, and the dtype of the features.
// Indices and coordinates are checked here on the CPU. On CUDA the kernels assert on them, and they
// are checked here as well under TORCH_POINTATTN_CHECK=1.
class Checks {
 public:
  Checks(const char* op, Name lead_name, const Tensor& lead)
      : op_(op), lead_name_(lead_name), lead_(lead) {
    begin_host_budget();
  }

  template <typename... Words>
  [[noreturn]] void fail(const Words&... words) const {
    std::ostringstream message;
    ((message << caller_of(op_) << ": ") << ... << words);
    throw std::runtime_error(message.str());
  }

  // A count in [0, kMaxCount].
  void count(Name name, int64_t value) const;

  // A count in [1, kMaxCount].
  int positive(Name name, int64_t value) const;

  // One value for all three axes, or one for each.
  template <typename V>
  std::array<V, 3> per_axis(Name name, const std::vector<V>& values) const {
    if (values.size() == 1) return {values[0], values[0], values[0]};
    if (values.size() != 3) {
      fail(name, " must be one number or one for each of 3 axes, got ", values.size());
    }
    return {values[0], values[1], values[2]};
  }

  // On the lead's device, and of this shape, whose numbers come from the arguments `source`.
  void shape(Name name, const Tensor& tensor, const Shape& expected, Name source = {}) const;

  void floating(Name name, const Tensor& tensor) const;

  // shape(), and of the lead's floating dtype. Returns it with contiguous rows.
  Tensor features(Name name, const Tensor& tensor, const Shape& expected, Name source = {}) const;

  // As features(), but float32 is accepted beside half types. Returns it contiguous.
  Tensor table(Name name, const Tensor& tensor, const Shape& expected, Name source = {}) const;

  // shape(), floating and finite. Returns it contiguous, in float32 or float64 like the lead.
  Tensor coordinates(Name name, const Tensor& tensor, const Shape& expected,
                     Name source = {}) const;

  // Values of int32 or int64 in [lowest, limit).
  Index indices(Name name, const Tensor& tensor, const Shape& expected, Name source, int64_t lowest,
                int64_t limit) const;

  // A vector of indices().
  Index index(Name name, const Tensor& tensor, Dim length, Name source, int64_t lowest,
              int64_t limit) const;

  // A vector that holds each of its positions once.
  Index permutation(Name name, const Tensor& tensor) const;

  // Table rows: (E, A) of uint8, int32 or int64 in [0, limit).
  Index rel(const Tensor& tensor, Dim edges, Dim axes, Name source, int64_t limit) const;

  // Boundaries that rise from 0 to `total`.
  Index ptr(Name name, const Tensor& tensor, int64_t total) const;

  // A vector that never decreases, in [0, limit). `meaning` states its convention.
  Index ascending(Name name, const Tensor& tensor, int64_t limit, const std::string& meaning) const;

  // One member of each group of `ptr`, or of all `total`. That of an empty one is not used.
  Index members(Name name, const Tensor& tensor, const std::optional<Index>& ptr,
                int64_t total) const;

  // No value is above the one at its place in `bounds`.
  void at_most(Name name, const Index& values, Name bounds_name, const Index& bounds) const;

 private:
  void row_limit(Name name, const Tensor& tensor) const;
  void range(Name name, const Index& index) const;

  const char* op_;
  Name lead_name_;
  const Tensor& lead_;
};

}  // namespace pointattn
