// A RowMap and its gradients, as the kernels of rows.cu and layer_norm.cu take them.
#pragma once

#include "block/dense/cuda/operand.cuh"

namespace pointattn::block::dense {

constexpr int kForwardBlocks = 3, kBackwardBlocks = 2;  // on each processor

// The packs of four channels that a thread has in flight.
template <typename T>
constexpr int kPacksPerThread = sizeof(T) == 8 ? 1 : 4;

template <typename T>
struct Map {
  using A = Acc<T>;

  Operand<T> x, bias, mean, variance, gain, shift;
  RowFactors<A> factors;
  const bool* valid;
  A eps;
  int width;
  Activation activation;

  explicit Map(const RowMap& map)
      : x(map.x, map.width),
        bias(map.bias),
        mean(map.mean),
        variance(map.variance),
        gain(map.gain),
        shift(map.shift),
        factors(map.drop_path),
        valid(map.valid ? input_data<bool>(*map.valid) : nullptr),
        eps(static_cast<A>(map.eps)),
        width(static_cast<int>(map.width)),
        activation(map.activation) {}
};

template <typename T>
struct MapGrads {
  Operand<T> grad, dgain, dshift, dx;
  Operand<T> added;         // the residual if there is an activation, and else `skip`
  Operand<T> first_result;  // `out` or `dresidual`; no call has both
  bool gives_out;
  const Acc<T>* count;
  Acc<T>* parts;

  MapGrads(const RowMap& map, const RowGrads& given, const Tensor& parts)
      : grad(given.grad, map.width),
        dgain(given.dgain),
        dshift(given.dshift),
        dx(given.dx),
        added(map.activation == Activation::none ? given.skip : map.residual),
        first_result(given.out ? given.out : given.dresidual),
        gives_out(given.out.has_value()),
        count(given.count ? input_data<Acc<T>>(*given.count) : nullptr),
        parts(output_data<Acc<T>>(parts)) {}
};

// The channels that a backward pass writes.
inline int64_t written_width(const RowMap& map, const RowGrads& given) {
  const Optional& widest = given.out ? given.out : given.dx;
  return widest ? widest->size(1) : map.width;
}

// Kernels::map_rows and map_rows_backward for Norm::layer.
void map_layer_norm(ScalarType dtype, const RowMap& map, const Tensor& out);
Tensor map_layer_norm_backward(ScalarType dtype, const RowMap& map, const RowGrads& given);

}  // namespace pointattn::block::dense
