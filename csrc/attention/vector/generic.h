// Runs the sweeps that a call wants. Include a device's squares first. Its Runner is a Device with:
//   run(sweep, tasks)               gives each task to a team
//   teams(sweep)                    how many tasks suit a sweep that sums in parts
//   slab(view)                      how many tiles' terms of dk to hold at a time, or 0 for atomics
//   clear(tensor)                   fills it with zeros
//   add_rows(index, terms, sums)    sums[index[e]] += terms[e], in a fixed order
//   add_up(first, second)           gives two PartSums their totals, in a fixed order
#pragma once

#include "attention/vector/sweeps.h"

namespace pointattn::attention::vector {
namespace {

// The squares that hold an axis, with room for a chunk of fixed width that reaches beyond it.
template <typename T>
POINTATTN_HOST_DEVICE int packed_squares(int size) {
  return squares_for(size) + (sizeof(T) == 2 && size > 0 ? 2 : 0);
}

template <typename A>
struct Unpacked {
  const A* data;
  int rows, columns;
  bool is_transposed;
  int64_t end;  // of its packed elements
};

// Packs the weights and the lines, and checks the index.
template <typename T, Target target>
View<T> make_view(Device<target>& device, const Params& x) {
  using A = Acc<T>;
  const Operands& given = x.given;
  View<T> view{Table<T>(given[kEdge]), Table<T>(given[kQuery]), Table<T>(given[kKey]),
               Table<T>(given[kOffsets])};
  view.index = x.index ? x.index->view : IndexView{};
  view.valid = x.valid ? input_data<bool>(*x.valid) : nullptr;
  view.skips_missing = x.skips_missing, view.slots = x.slots, view.points = x.points;
  view.channels = x.channels, view.groups = x.groups, view.hidden = x.hidden;

  std::array<Unpacked<A>, 5> sources;
  const std::tuple<Weights<T>&, Operand, bool> list[] = {{view.to_hidden, kHidden, true},
                                                         {view.to_channels, kEncoder, true},
                                                         {view.back_to_hidden, kEncoder, false},
                                                         {view.from_groups, kMix, false},
                                                         {view.to_groups, kMix, true}};
  int64_t size = 0;
  for (int m = 0; const auto& [weights, operand, is_transposed] : list) {
    const std::optional<Tensor>& tensor = given[operand];
    const int rows = tensor ? tensor->size(is_transposed) : 0,
              columns = tensor ? tensor->size(!is_transposed) : 0;
    size += int64_t{kArea} * packed_squares<T>(rows) * packed_squares<T>(columns);
    sources[m++] = {tensor ? input_data<A>(*tensor) : nullptr, rows, columns, is_transposed, size};
  }
  T* const packed = size ? device.template allocate<T>(size) : nullptr;
  for (int m = 0; m < std::ssize(sources); ++m) {
    std::get<0>(list[m]) = {packed + (m ? sources[m - 1].end : 0), sources[m].rows,
                            packed_squares<T>(sources[m].columns)};
  }
  const std::optional<Tensor>& line = given[kAffine] ? given[kAffine] : given[kDrift];
  const int channels = line ? line->size(1) : 0,
            line_size = 2 * kSide * packed_squares<T>(channels);
  const A* const affine = given[kAffine] ? input_data<A>(*given[kAffine]) : nullptr;
  const A* const drift = given[kDrift] ? input_data<A>(*given[kDrift]) : nullptr;
  A* const lines = line ? device.template allocate<A>(2 * line_size) : nullptr;
  view.affine = affine ? lines : nullptr, view.drift = drift ? lines + line_size : nullptr;
  const IndexView index = view.index;
  const int64_t asserted = target == Target::cuda ? ceil_div(index.size, 8) : 0;
  device.for_each(std::max({size, asserted, int64_t{line_size}}), [=] POINTATTN_KERNEL(int64_t i) {
    if (i < line_size) {
      const int channel = i / (2 * kSide) * kSide + i % kSide,
                at = i / kSide % 2 * channels + channel;
      lines[i] = affine && channel < channels ? affine[at] : 0;
      lines[line_size + i] = drift && channel < channels ? drift[at] : 0;
    }
    bool is_allowed = true;
    POINTATTN_UNROLL
    for (int j = 0; j < 8; ++j) {
      if (i < asserted && i + j * asserted < index.size)
        is_allowed &= index.allows(index[i + j * asserted]);
    }
    Device<target>::expect(is_allowed);
    if (i >= size) return;
    int64_t begin = 0;
    for (const Unpacked<A>& source : sources) {
      if (i >= begin && i < source.end) {
        const int square = (i - begin) / kArea, across = packed_squares<T>(source.columns);
        const Place place = packed_place<T>(i % kArea);
        const int64_t row = square / across * kSide + place.row,
                      column = square % across * kSide + place.column;
        const int64_t at =
            source.is_transposed ? column * source.rows + row : row * source.columns + column;
        packed[i] =
            static_cast<T>(row < source.rows && column < source.columns ? source.data[at] : 0);
      }
      begin = source.end;
    }
  });
  return view;
}

// The sums of each part for a wanted matrix, with padded rows and columns.
template <typename A>
struct PartSums {
  Table<A> table;
  int64_t parts = 0, part_size = 0;
  A* out = nullptr;
  int64_t size = 0;  // of `out`
  int columns = 0;

  PartSums(Arena& arena, const std::optional<Tensor>& wanted, int64_t count, int rows) {
    if (!wanted) return;
    out = output_data<A>(*wanted), size = wanted->numel(), columns = wanted->size(1);
    const int width = ceil_div(columns, 4) * 4;
    parts = count, part_size = int64_t{rows} * width;
    table = {arena.allocate<A>(parts * part_size), width, width};
  }

  // Where element i of `out` lies in the first part.
  POINTATTN_HOST_DEVICE const A* terms_of(int64_t i) const {
    return table.at(i / columns, i % columns);
  }
};

// The keys of so many points from `first` on, slot after slot.
template <Target target>
void copy_keys(Device<target>& device, IndexView index, int64_t slots, int64_t points,
               int64_t first, int64_t count, int* keys) {
  device.for_each(slots * count, [=] POINTATTN_KERNEL(int64_t i) {
    const int64_t point = first + i % count;
    keys[i] = point < points ? index[i / count * points + point] : -1;
  });
}

// Whether the edges share rows of dk. Otherwise each has a row of its own.
bool is_scattered(const std::optional<Tensor>& dk) {
  return dk && dk->dim() == 2;
}

template <typename T, Form form, int kWidth, typename Runner>
void sweep_rows(Runner& runner, const View<T>& view, const Operands& wanted) {
  using A = Acc<T>;
  const int64_t tiles = ceil_div(view.points, kSide);
  const std::optional<Tensor>& dk = wanted[kKey];
  RowSweep<T, form, kWidth> sweep{view, Table<T>(wanted[kQuery]), {}, {}, {}, 0, tiles};
  const bool scatters = is_scattered(dk);
  if (scatters) runner.clear(*dk);
  const int64_t slab = std::min(runner.slab(view), tiles);
  if (!scatters || slab == 0) {
    if (scatters) sweep.dk = Table<A>(dk);
    if (!scatters) sweep.own_dk = Table<T>(dk);
    return runner.run(sweep, sweep.tasks());
  }
  const Tensor terms = empty(*dk, {view.slots * slab * kSide, view.channels});
  int* const keys = runner.template allocate<int>(terms.size(0));
  sweep.terms_of_dk = Table<A>(terms);
  for (; sweep.first < tiles; sweep.first += slab) {
    sweep.tiles = std::min(slab, tiles - sweep.first);
    runner.run(sweep, sweep.tasks());
    const int64_t count = sweep.tiles * kSide;
    copy_keys(runner, view.index, view.slots, view.points, sweep.first * kSide, count, keys);
    runner.template add_rows<A>({keys, sizeof(int), view.slots * count, -1, dk->size(0)}, terms,
                                *dk);
  }
}

// As many parts as keep the device busy, with equally many tiles each.
template <typename Runner, typename Sweep>
int64_t count_parts_of(const Runner& runner, const Sweep& sweep) {
  const int64_t tiles = std::max<int64_t>(ceil_div(sweep.view.points, kSide), 1);
  const int64_t most =
      std::max<int64_t>(runner.teams(sweep) / std::max(sweep.tasks_per_part(), 1), 1);
  return ceil_div(tiles, ceil_div(tiles, most));
}

template <typename T, Form form, int kWidth, typename Runner>
void sweep_sums(Runner& runner, const View<T>& view, const std::optional<Tensor>& dmix,
                const std::optional<Tensor>& dline, bool is_of_drift) {
  SumSweep<T, form, kWidth> sweep{view, Table<Acc<T>>(dmix), {}, is_of_drift};
  sweep.parts = count_parts_of(runner, sweep);
  const PartSums<Acc<T>> of_mix(runner, dmix, sweep.parts, view.groups),
      of_line(runner, dline, sweep.parts * sweep.kLineRows, 2);
  sweep.dmix = of_mix.table, sweep.dline = of_line.table;
  runner.run(sweep, sweep.parts * sweep.tasks_per_part());
  runner.add_up(of_mix, of_line);
}

template <typename T, Form form, int kWidth, int kUnits, typename Runner>
void sweep_encoder(Runner& runner, const View<T>& view, const Operands& wanted, bool with_rows) {
  EncoderSweep<T, form, kWidth, kUnits> sweep{view};
  if (with_rows) {
    runner.clear(*wanted[kKey]);
    sweep.dq = Table<T>(wanted[kQuery]), sweep.dk = Table<Acc<T>>(wanted[kKey]);
  }
  sweep.parts = count_parts_of(runner, sweep);
  const int chunks = decltype(sweep)::Channels::number(view.channels);
  const PartSums<Acc<T>> of_hidden(runner, wanted[kHidden], sweep.parts * chunks, view.hidden),
      of_encoder(runner, wanted[kEncoder], sweep.parts, view.channels);
  sweep.dhidden = of_hidden.table, sweep.dencoder = of_encoder.table;
  runner.run(sweep, sweep.parts * sweep.tasks_per_part());
  runner.add_up(of_hidden, of_encoder);
}

template <typename T, Form form, int kWidth, typename Runner>
void run_form(Runner& runner, const View<T>& view, const Operands& wanted) {
  if (wanted[kEdge]) {
    EdgeSweep<T, form, kWidth> sweep{view, Table<T>(wanted[kEdge]), squares_for(view.points), 1};
    sweep.span =
        std::clamp<int64_t>(sweep.tasks() / (4 * runner.teams(sweep)), 1, std::max(view.slots, 1));
    runner.run(sweep, sweep.tasks());
  }
  const bool encodes = wanted[kHidden] || wanted[kEncoder],
             takes_atomics = is_scattered(wanted[kKey]) && runner.slab(view) == 0,
             is_alike = form == Form::relation || (form == Form::weighted && !wanted[kQuery]),
             is_joined = encodes && view.hidden > 0 && takes_atomics && is_alike;
  if ((wanted[kQuery] || wanted[kKey]) && !is_joined)
    sweep_rows<T, form, kWidth>(runner, view, wanted);
  // The other forms seldom want these sums, and so have only one width of them.
  constexpr int kSumWidth = kWidth && form != Form::relation ? 2 : kWidth;
  if (wanted[kMix] || wanted[kAffine]) {
    sweep_sums<T, form, kSumWidth>(runner, view, wanted[kMix], wanted[kAffine], false);
  }
  if (wanted[kDrift])
    sweep_sums<T, form, kSumWidth>(runner, view, std::nullopt, wanted[kDrift], true);
  if (!encodes) return;
  if constexpr (kWidth > 1 && form != Form::product) {
    if (view.hidden <= kSide)
      return sweep_encoder<T, form, kWidth, 1>(runner, view, wanted, is_joined);
  }
  sweep_encoder<T, form, kWidth, kWidth ? 3 : 0>(runner, view, wanted, is_joined);
}

// Wider chunks repeat less work, unless much of the last one is empty.
template <typename T, Form form, typename Runner>
void choose_width(Runner& runner, const View<T>& view, const Operands& wanted) {
  const int squares = squares_for(view.channels);
  if constexpr (sizeof(T) > 2) {
    run_form<T, form, 0>(runner, view, wanted);
  } else if (form == Form::relation && squares == 1) {
    run_form<T, form, form == Form::relation ? 1 : 2>(runner, view, wanted);
  } else if (squares <= 2 || squares == 4 || squares == 7 || squares == 10) {
    run_form<T, form, 2>(runner, view, wanted);
  } else {
    run_form<T, form, form == Form::product ? 2 : 3>(runner, view, wanted);
  }
}

template <typename T, typename Runner>
void find_partials(const Params& x) {
  Runner runner(*x.given[kKey]);
  const View<T> view = make_view<T>(runner, x);
  if (x.form == Form::relation) choose_width<T, Form::relation>(runner, view, x.wanted);
  if (x.form == Form::product) choose_width<T, Form::product>(runner, view, x.wanted);
  if (x.form == Form::weighted) choose_width<T, Form::weighted>(runner, view, x.wanted);
}

template <typename A, Target target>
void fill_group_matrix(int64_t groups, int64_t run, const Tensor& out) {
  A* const values = output_data<A>(out);
  const int64_t channels = out.size(1);
  Device<target>(out).for_each(out.numel(), [=] POINTATTN_KERNEL(int64_t i) {
    values[i] = i % channels / run % groups == i / channels;
  });
}

}  // namespace

template <Target target>
void Kernels<target>::group_matrix(int64_t groups, int64_t run, const Tensor& out) {
  dispatch_coordinates(out, [&]<typename A>() { fill_group_matrix<A, target>(groups, run, out); });
}

}  // namespace pointattn::attention::vector
