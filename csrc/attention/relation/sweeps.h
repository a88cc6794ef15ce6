// The four sweeps that give the form's derivatives. Each is a function of the number of a task.
//
// A tile is 16 points, taken one slot at a time. So a sum over a point's slots stays in its place
// in a square, and any number of slots works. A sum over all edges is taken in parts, each of which
// has every so-manyth tile and writes sums of its own.
// A narrow sweep serves up to 16 channels and groups, with fewer registers.
#pragma once

#include "attention/relation/terms.h"

namespace pointattn::attention::relation {
namespace {

// By `edge`. A task is a tile, `span` of its slots, and a chunk of the groups.
template <typename T, Form form, bool kIsNarrow>
struct EdgeSweep {
  using A = Acc<T>;
  static constexpr int kChunk = kIsNarrow ? 1 : kEdgeChunk, kGroupChunk = kIsNarrow ? 1 : 2;

  View<T> view;
  Table<T> out;
  int tiles, span;

  int64_t tasks() const {
    return tiles * ceil_div(view.slots, span) * Chunk::number(view.groups, kGroupChunk);
  }

  POINTATTN_TEAM void operator()(int64_t task) const {
    const int rest = task / tiles, chunks = Chunk::number(view.groups, kGroupChunk),
              begin = rest / chunks * span;
    const Chunk groups = Chunk::of(rest % chunks, view.groups, kGroupChunk);
    const int all = kIsNarrow ? 1 : squares_for(view.channels);
    Terms<T, form, kChunk> terms(view, task % tiles);
    terms.for_slots(begin, view.slots - begin < span ? view.slots : begin + span, [&](int slot) {
      Square<A> sums[kGroupChunk] = {};
      POINTATTN_ROLLED
      for (int first = 0; first < all; first += kChunk) {
        const Chunk chunk{first, all - first < kChunk ? all - first : kChunk};
        if (slot == begin || all > kChunk) terms.read_queries(chunk);
        terms.relate(chunk);
        for_squares<kChunk>(chunk.count, [&](int f) {
          const Square<T> value = narrowed<T>(terms.value(f, chunk.column(f)));
          for_squares<kGroupChunk>(groups.count, [&](int g) {
            view.to_groups.apply(sums[g], value, chunk.first + f, groups.first + g);
          });
        });
      }
      for_squares<kGroupChunk>(groups.count, [&](int g) {
        if (view.skips_missing) sums[g] = only(terms.keys, sums[g]);
        write(out, terms.edges, groups.column(g), narrowed<T>(sums[g]));
      });
    });
  }
};

// Calls f(slot) in each slot of a tile, for which `terms` has the weights, and perhaps the
// relations.
template <typename T, typename Terms, typename F>
POINTATTN_TEAM void for_slots(const View<T>& view, Terms& terms, Chunk chunk, bool relates, F f) {
  terms.read_queries(chunk);
  terms.for_slots(0, view.slots, [&](int slot) {
    terms.weigh(chunk, relates);
    f(slot);
  });
}

// By q and k. A task is one of `tiles` tiles from `first` on, and a chunk of the channels.
template <typename T, Form form, bool kIsNarrow>
struct RowSweep {
  using A = Acc<T>;
  static constexpr int kChunk = kIsNarrow ? 1 : kRowChunk;

  View<T> view;
  Table<T> dq, own_dk;   // the second for keys without an index
  Table<A> dk;           // to be added to by atomics; or else
  Table<A> terms_of_dk;  // a row for each slot and each point of these tiles
  int64_t first, tiles;

  int64_t tasks() const { return tiles * Chunk::number(view.channels, kChunk); }

  POINTATTN_TEAM void operator()(int64_t task) const {
    const Chunk chunk = Chunk::of(task / tiles, view.channels, kChunk);
    const int64_t tile = task % tiles;
    Terms<T, form, kChunk> terms(view, first + tile);
    Square<A> sums[kChunk];
    for_squares<kChunk>(chunk.count, [&](int f) { sums[f] = {}; });
    const bool has_own_dq = form == Form::weighted && dq;
    for_slots(view, terms, chunk, terms.is_curved() || has_own_dq, [&](int slot) {
      for_squares<kChunk>(chunk.count, [&](int f) {
        if (has_own_dq) sums[f] = sums[f] + terms.by_query(f);
        if (has_own_dq && !(own_dk || dk || terms_of_dk)) return;
        const int column = chunk.column(f);
        const Square<A> by_key = terms.by_key(f, column);
        if (form != Form::weighted) sums[f] = sums[f] - by_key;
        if (own_dk) write(own_dk, terms.edges, column, narrowed<T>(by_key));
        if (terms_of_dk) {
          const int64_t row = (slot * tiles + tile) * kSide;
          write(terms_of_dk, pick([&](int r) { return row + own_row(r); }), column, by_key);
        }
#ifdef __CUDACC__
        if (dk) add(dk, terms.keys, column, by_key);
#endif
      });
    });
    for_squares<kChunk>(chunk.count, [&](int f) {
      write(dq, terms.points, chunk.column(f), narrowed<T>(sums[f]));
    });
  }
};

// The rows of a square of outer products, from the channel `first` on, in one of many matrices.
POINTATTN_TEAM Picks turned_rows(int64_t matrix, int height, int first) {
  return pick([&](int r) {
    const int row = first + turned_row(r);
    return row < height ? matrix * height + row : -1;
  });
}

// By `mix`, and by `affine` or `drift`. A task is a part, a chunk of the channels and 16 groups.
template <typename T, Form form, bool kIsNarrow>
struct SumSweep {
  using A = Acc<T>;
  static constexpr int kChunk = kIsNarrow ? 1 : kSumChunk;

  View<T> view;
  Table<A> dmix;   // (parts, G, C)
  Table<A> dline;  // (parts, 16, 2, C)
  bool is_of_drift;
  int64_t parts;

  int tasks_per_part() const {
    return Chunk::number(view.channels, kChunk) * (dmix ? squares_for(view.groups) : 1);
  }

  POINTATTN_TEAM void operator()(int64_t task) const {
    const int64_t part = task % parts;
    const int chunks = Chunk::number(view.channels, kChunk), g = task / parts / chunks;
    const Chunk chunk = Chunk::of(task / parts % chunks, view.channels, kChunk);
    const bool has_line = form == Form::relation && dline && g == 0;
    Square<A> products[kChunk] = {};
    Line<A> sums[kChunk] = {};
    for (int tile = part; tile < squares_for(view.points); tile += parts) {
      Terms<T, form, kChunk> terms(view, tile);
      for_slots(view, terms, chunk, true, [&](int) {
        const Square<T> edge = dmix ? turned(terms.edge(g)) : Square<T>{};
        for_squares<kChunk>(chunk.count, [&](int f) {
          const int column = chunk.column(f);
          if (dmix) add_outer(products[f], edge, turned(narrowed<T>(terms.value(f, column))));
          if (!has_line) return;
          const Square<A> x = terms.x(f);
          const Square<A> term =
              is_of_drift ? only(terms.counted, x) : terms.gated(f, terms.affine(column));
          sums[f] = {sums[f].slope + term * x, sums[f].intercept + term};
        });
      });
    }
    for_squares<kChunk>(chunk.count, [&](int f) {
      write(dmix, turned_rows(part, view.groups, g * kSide), chunk.column(f), products[f]);
      if (!has_line) return;
      const auto rows = [&](int i) {
        return pick([&](int r) { return (part * kSide + own_row(r)) * 2 + i; });
      };
      const A factor = is_of_drift ? 0.5 : 1;
      write(dline, rows(0), chunk.column(f), map([=](A x) { return x * factor; }, sums[f].slope));
      write(dline, rows(1), chunk.column(f), sums[f].intercept);
    });
  }
};

// By `hidden` and `encoder`. A task is a part, a chunk of the channels and one of the hidden units.
template <typename T, Form form, bool kIsNarrow>
struct EncoderSweep {
  using A = Acc<T>;
  static constexpr int kChunk = kIsNarrow ? 1 : kEncoderChunk, kUnits = kEncoderChunk;

  View<T> view;
  Table<A> dhidden;   // (parts, chunks of channels, H, A)
  Table<A> dencoder;  // (parts, C, H)
  int64_t parts;

  int tasks_per_part() const {
    return Chunk::number(view.channels, kChunk) * Chunk::number(view.hidden, kUnits);
  }

  POINTATTN_TEAM void operator()(int64_t task) const {
    const int64_t part = task % parts;
    const int chunks = Chunk::number(view.channels, kChunk), number = task / parts % chunks;
    const Chunk chunk = Chunk::of(number, view.channels, kChunk);
    const Chunk units = Chunk::of(task / parts / chunks, view.hidden, kUnits);
    Square<A> of_hidden[kUnits] = {}, of_encoder[kChunk][kUnits] = {};
    for (int tile = part; tile < squares_for(view.points); tile += parts) {
      Terms<T, form, kChunk> terms(view, tile);
      for_slots(view, terms, chunk, terms.is_curved(), [&](int) {
        Square<T> dd[kChunk], turned_dd[kChunk];
        for_squares<kChunk>(chunk.count, [&](int f) {
          dd[f] = narrowed<T>(terms.by_position(f, chunk.column(f)));
          turned_dd[f] = turned(dd[f]);
        });
        const Square<T> offsets = turned(terms.offsets);
        for_squares<kUnits>(units.count, [&](int h) {
          const Square<A> z = terms.hidden(units.first + h);
          const Square<T> active = turned(narrowed<T>(rectified(z)));
          Square<A> dactive = {};
          for_squares<kChunk>(chunk.count, [&](int f) {
            add_outer(of_encoder[f][h], turned_dd[f], active);
            view.back_to_hidden.apply(dactive, dd[f], chunk.first + f, units.first + h);
          });
          add_outer(of_hidden[h], turned(narrowed<T>(where_positive(z, dactive))), offsets);
        });
      });
    }
    for_squares<kUnits>(units.count, [&](int h) {
      write(dhidden, turned_rows(part * chunks + number, view.hidden, units.column(h)), 0,
            of_hidden[h]);
      for_squares<kChunk>(chunk.count, [&](int f) {
        write(dencoder, turned_rows(part, view.channels, chunk.column(f)), units.column(h),
              of_encoder[f][h]);
      });
    });
  }
};

}  // namespace
}  // namespace pointattn::attention::relation
