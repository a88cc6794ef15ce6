// Which kernel serves a call of window_attention. The first rule that holds wins.
#pragma once

#include "attention/window/cuda/tuned.cuh"
#include "core/choices.h"

namespace pointattn::attention::window {

// The mean sizes of windows from which the plain kernel beats those with tables, and one backward
// pass beats two.
constexpr int kLeastPlainSize = 16, kLeastOnePassSize = 256;

template <typename T>
Kind choose_kind(const Launcher& launch, const WindowView<T>& view) {
  if (sizeof(T) == 8 || view.of_queries.count == 0 || view.of_keys.count == 0) return Kind::none;
  const int channels = view.channels, axes = view.axes;
  const bool is_ampere = launch.architecture() >= 80;  // or newer
  const bool is_plain = !view.given && view.scale > 0 && channels <= kMostPlainChannels &&
                        (is_ampere || std::is_same_v<T, Half>);
  const bool is_tuned =
      is_ampere && tuned_channels(channels) && view.template has_packs<kChannelPack>();
  const bool is_half = is_tuned && sizeof(T) == 2, is_float = is_tuned && sizeof(T) == 4;
  const struct {
    Kind kind;
    const char* name;
    bool holds;
  } rules[] = {
      {Kind::plain, "window.plain", is_plain && view.mean_size() >= kLeastPlainSize},
      {Kind::bias, "window.bias", is_half && !view.has_vector_tables() && axes <= kTunedAxes},
      {Kind::tables, "window.tables",
       is_half && view.given && axes <= (channels <= 16 ? kMostTableAxes : kTunedAxes)},
      {Kind::lookup, "window.lookup",
       is_float && channels <= kMostLookupChannels && axes <= kTunedAxes &&
           view.rows <= kLookupRows},
      {Kind::plain, "window.plain", is_plain},
  };
  for (const auto& [kind, name, holds] : rules) {
    if (!holds || !may_choose(name)) continue;
    if (kind == Kind::plain || fits_shared(launch, view, kind)) return kind;
  }
  return Kind::none;
}

template <typename T>
bool takes_one_pass(const WindowView<T>& view) {
  return view.mean_size() >= kLeastOnePassSize && !view.is_deterministic &&
         may_choose("window.plain.one_pass");
}

// Feeders pay if both sides of an average window hold one and a half of their large tiles.
template <typename T>
bool takes_feeders(const Launcher& launch, const WindowView<T>& view, int tile) {
  const int64_t count = std::min(view.of_queries.count, view.of_keys.count);
  return launch.has_warpgroups() && 2 * count >= 3 * tile * (view.of_keys.ptr.size - 1) &&
         may_choose("window.plain.fed");
}

// Whether a call with tables has instances for its very shape.
template <typename T>
bool takes_cubic(const WindowView<T>& view) {
  return (view.kind == Kind::tables || view.kind == Kind::lookup) && Cubic::fits(view) &&
         may_choose(sizeof(T) == 2 ? "window.tables.cubic" : "window.lookup.cubic");
}

}  // namespace pointattn::attention::window
