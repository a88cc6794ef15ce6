#include <torch/csrc/stable/ops.h>

#include "block/dense/steps.h"
#include "conv/sparse/kernels.h"
#include "core/checks.h"
#include "core/library.h"

namespace pointattn::conv::sparse {
namespace {

using Optional = std::optional<Tensor>;

constexpr int64_t kMaxChannels = 1 << 14;

// A KernelMap's fields.
struct Fields {
  Tensor order, neighbors, repeats;
  Optional coarse_order, coarse_neighbors;
};

// A checked map, in the direction of one convolution.
class Map {
 public:
  Map(const Checks& check, const Fields& given, bool transposed)
      : is_strided_(given.coarse_order.has_value()), transposed_(transposed) {
    if (given.coarse_neighbors.has_value() != is_strided_) {
      check.fail("coarse_order and coarse_neighbors must both be given, or neither");
    }
    if (transposed && !is_strided_) {
      check.fail("transposed=True needs a map from strided_map, got a submanifold map");
    }
    const int64_t rows = given.order.numel();
    const int64_t coarse_rows = is_strided_ ? given.coarse_order->numel() : rows;
    fine_ = coarse_ = table(check, "order", given.order, "neighbors", given.neighbors,
                            {"k0", "k1", "k2", rows}, coarse_rows);
    size_ = {given.neighbors.size(0), given.neighbors.size(1), given.neighbors.size(2)};
    if (is_strided_) {
      coarse_ = table(check, "coarse_order", *given.coarse_order, "coarse_neighbors",
                      *given.coarse_neighbors, {size_[0], size_[1], size_[2], coarse_rows}, rows);
    }
    const Index spans = check.indices("repeats", given.repeats, {rows, 2}, "order", -1, rows + 1);
    repeats_ = {fine_.order, hold(check, "repeats", spans), fine_.size};
  }

  const Table& of_out() const { return transposed_ ? fine_ : coarse_; }
  const Table& of_x() const { return transposed_ ? coarse_ : fine_; }

  Shape weight_shape(Dim out, Dim in) const { return {out, size_[0], size_[1], size_[2], in}; }

  Tensor empty_weight(const Tensor& grad, const Tensor& x, ScalarType dtype) const {
    return empty(x, {grad.size(1), size_[0], size_[1], size_[2], x.size(1)}, dtype);
  }

  Gather backward(const Tensor& grad, const Tensor& weight, const Tensor& grad_x) const {
    Gather gather{of_x(), grad, weight, grad_x};
    gather.swaps_channels = true;
    gather.mirrors_taps = !is_strided_;
    if (!transposed_) gather.of_out = repeats_;
    if (transposed_ || !is_strided_) gather.of_x = repeats_;
    if (!is_strided_) gather.centre = fine_.taps / 2;
    return gather;
  }

 private:
  const int* hold(const Checks& check, Name name, const Index& index) {
    if (index.view.width != sizeof(int)) check.fail(name, " must be int32, got int64");
    return input_data<int>(held_.emplace_back(index.tensor));
  }

  Table table(const Checks& check, Name order_name, const Tensor& order, Name name,
              const Tensor& neighbors, const Shape& shape, int64_t sources) {
    const int* const rows = hold(check, order_name, check.permutation(order_name, order));
    const Index read = check.indices(name, neighbors, shape, order_name, -1, sources);
    const int64_t taps = neighbors.size(0) * neighbors.size(1) * neighbors.size(2);
    return {rows, hold(check, name, read), static_cast<int>(order.numel()),
            check.positive("the number of taps", taps)};
  }

  bool is_strided_, transposed_;
  std::array<int64_t, 3> size_;
  std::vector<Tensor> held_;
  Table fine_, coarse_;
  Repeats repeats_;
};

void check_channels(const Checks& check, Name name, int64_t channels) {
  if (channels > kMaxChannels) check.fail(name, " must have at most 2^14 channels, got ", channels);
}

Tensor checked_rows(const Checks& check, Name name, const Tensor& rows, const Table& table) {
  const Tensor checked = check.features(name, rows, {table.size, "C"}, "kernel_map");
  check_channels(check, name, rows.size(1));
  return checked;
}

Tensor run(const Gather& gather) {
  if (gather.out.numel() > 0) on_target([&](auto target) { Kernels<target>::gather(gather); });
  return gather.out;
}

Tensor sparse_conv(Tensor x, Tensor weight, Tensor order, Tensor neighbors, Tensor repeats,
                   Optional coarse_order, Optional coarse_neighbors, bool transposed,
                   Optional bias) {
  const Checks check("sparse_conv", "x", x);
  const Map map(check, {order, neighbors, repeats, coarse_order, coarse_neighbors}, transposed);
  x = checked_rows(check, "x", x, map.of_x());
  weight = check.table("weight", weight, map.weight_shape("C_out", x.size(1)), {"kernel_map", "x"});
  check_channels(check, "weight", weight.size(0));
  if (bias) bias = check.table("bias", *bias, {weight.size(0)}, "weight");
  return run({map.of_out(), x, weight, empty(x, {map.of_out().size, weight.size(0)}), bias});
}

// These take a checked `grad`.
Tensor of_input(const Checks& check, const Map& map, const Tensor& grad, Tensor weight) {
  weight = check.table("weight", weight, map.weight_shape(grad.size(1), "C_in"), "grad");
  check_channels(check, "weight", weight.size(4));
  return run(map.backward(grad, weight, empty(grad, {map.of_x().size, weight.size(4)})));
}

Tensor of_weight(const Checks& check, const Map& map, const Tensor& grad, Tensor x, bool widened,
                 const Optional& dbias = {}) {
  x = checked_rows(check, "x", x, map.of_x());
  const Tensor out = map.empty_weight(grad, x, widened ? acc_type(x) : x.scalar_type());
  if (out.numel() > 0) {
    on_target(
        [&](auto target) { Kernels<target>::weight_grad(map.of_out(), grad, x, out, dbias); });
  }
  return out;
}

// The result has the type of `skip`, which may be the wider one.
Tensor with_skip(const Checks& check, const Tensor& dx, const Optional& skip) {
  if (!skip) return dx;
  const Tensor added = check.table("skip", *skip, {dx.size(0), dx.size(1)}, "x");
  const block::dense::RowMap sum{.x = dx, .width = dx.size(1), .residual = added};
  const Tensor out = empty(added, added.sizes());
  if (out.numel() > 0) forward(block::dense::LinearNorm{dx.scalar_type(), {}, sum}, out);
  return out;
}

Tensor input_grad(Tensor grad, Tensor weight, Tensor order, Tensor neighbors, Tensor repeats,
                  Optional coarse_order, Optional coarse_neighbors, bool transposed) {
  const Checks check("_sparse_conv_input_grad", "grad", grad);
  const Map map(check, {order, neighbors, repeats, coarse_order, coarse_neighbors}, transposed);
  return of_input(check, map, checked_rows(check, "grad", grad, map.of_out()), weight);
}

Tensor weight_grad(Tensor grad, Tensor x, Tensor order, Tensor neighbors, Tensor repeats,
                   Optional coarse_order, Optional coarse_neighbors, bool transposed,
                   bool widened) {
  const Checks check("_sparse_conv_weight_grad", "grad", grad);
  const Map map(check, {order, neighbors, repeats, coarse_order, coarse_neighbors}, transposed);
  return of_weight(check, map, checked_rows(check, "grad", grad, map.of_out()), x, widened);
}

// The gradients of x, the weight and the bias that the bits of `wanted` ask for, in one call.
// `skip` is added to that of x.
std::vector<Tensor> all_grads(Tensor grad, int64_t wanted, Optional skip, Tensor x, Tensor weight,
                              Tensor order, Tensor neighbors, Tensor repeats, Optional coarse_order,
                              Optional coarse_neighbors, bool transposed, Optional bias) {
  const Checks check("_sparse_conv_backward", "grad", grad);
  const Map map(check, {order, neighbors, repeats, coarse_order, coarse_neighbors}, transposed);
  if (wanted & 4 && !bias) check.fail("wanted must name given arguments alone");
  const Tensor rows = checked_rows(check, "grad", grad, map.of_out());
  const auto is_wide = [&](const Tensor& own) { return own.scalar_type() != grad.scalar_type(); };
  std::vector<Tensor> grads;
  if (wanted & 1) grads.push_back(with_skip(check, of_input(check, map, rows, weight), skip));
  Optional dbias;
  if (wanted & 4)
    dbias = empty(rows, {rows.size(1)}, is_wide(*bias) ? acc_type(rows) : rows.scalar_type());
  const bool is_joined = wanted & 2 && dbias && is_wide(weight) == is_wide(*bias) &&
                         rows.numel() > 0 && row_size(x) > 0;
  if (wanted & 2) {
    grads.push_back(
        of_weight(check, map, rows, x, is_wide(weight), is_joined ? dbias : std::nullopt));
  }
  if (!dbias) return grads;
  if (rows.numel() == 0) {
    torch::stable::zero_(*dbias);
  } else if (!is_joined) {
    block::dense::sum_columns(rows, *dbias);
  }
  grads.push_back(*dbias);
  return grads;
}

const Operator kOperators[] = {
    {"sparse_conv(Tensor x, Tensor weight, Tensor order, Tensor neighbors, Tensor repeats,"
     " Tensor? coarse_order=None, Tensor? coarse_neighbors=None, bool transposed=False,"
     " Tensor? bias=None) -> Tensor",
     TORCH_BOX(&sparse_conv)},
    {"_sparse_conv_input_grad(Tensor grad, Tensor weight, Tensor order, Tensor neighbors,"
     " Tensor repeats, Tensor? coarse_order, Tensor? coarse_neighbors, bool transposed) -> Tensor",
     TORCH_BOX(&input_grad)},
    {"_sparse_conv_weight_grad(Tensor grad, Tensor x, Tensor order, Tensor neighbors,"
     " Tensor repeats, Tensor? coarse_order, Tensor? coarse_neighbors, bool transposed,"
     " bool widened) -> Tensor",
     TORCH_BOX(&weight_grad)},
    {"_sparse_conv_backward(Tensor grad, int wanted, Tensor? skip, Tensor x, Tensor weight,"
     " Tensor order, Tensor neighbors, Tensor repeats, Tensor? coarse_order,"
     " Tensor? coarse_neighbors, bool transposed, Tensor? bias) -> Tensor[]",
     TORCH_BOX(&all_grads)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::conv::sparse
