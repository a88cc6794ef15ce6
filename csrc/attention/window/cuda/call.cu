// window_attention on CUDA: chooses the kernel, lists the positions, and runs the passes.
#include "attention/window/cuda/choice.cuh"

namespace pointattn::attention::window {
namespace {

template <typename T>
void run(const WindowParams& params) {
  const Launcher launch(*params.queries.q);
  Arena arena(*params.queries.q);
  WindowView<T> view(params);
  view.kind = choose_kind(launch, view);
  view.tiers = takes_cubic(view) ? 3 : 1;
  view.is_deterministic = deterministic_algorithms();
  list_members(launch, arena, params.is_cross, view);
  if constexpr (sizeof(T) < 8) {
    if (view.kind == Kind::plain) run_plain(launch, arena, view, takes_one_pass(view));
  }
  if (params.queries.dout) {
    run_pass<Pass::queries>(launch, params, view);
    run_pass<Pass::keys>(launch, params, view);
  } else {
    run_pass<Pass::forward>(launch, params, view);
  }
  if (is_watched() && (view.kind == Kind::none || launch.read(view.left_count))) {
    note_choice("window.general");
  }
}

}  // namespace

template <>
void Kernels<Target::cuda>::forward(const WindowParams& params) {
  dispatch_floating(*params.queries.q, [&]<typename T>() { run<T>(params); });
}

template <>
void Kernels<Target::cuda>::backward(const WindowParams& params) {
  dispatch_floating(*params.queries.q, [&]<typename T>() { run<T>(params); });
}

}  // namespace pointattn::attention::window
