// The four sweeps that give the form's derivatives. Each is a function of the number of a task.
//
// A tile is 16 points, taken one slot at a time. So a sum over a point's slots stays in its place
// in a square, and any number of slots works. A sum over all edges is taken in parts, each of which
// has every so-manyth tile and writes sums of its own.
#pragma once

#include "attention/relation/terms.h"

namespace pointattn::attention::relation {
namespace {

constexpr int kGroupChunk = 4;

// By `edge`. A task is one slot of a tile, and a chunk of the groups.
template <typename T, Form form>
struct EdgeSweep {
  using A = Acc<T>;

  View<T> view;
  Table<T> out;

  int64_t tasks() const {
    return ceil_div(view.points, kSide) * view.slots * Chunk::number(view.groups, kGroupChunk);
  }

  POINTATTN_TEAM void operator()(int64_t task) const {
    const int64_t tile = task / view.slots, slot = task - tile * view.slots;
    const int chunks = Chunk::number(view.groups, kGroupChunk);
    const Chunk groups = Chunk::of(chunks > 1 ? tile % chunks : 0, view.groups, kGroupChunk);
    Terms<T, form, kEdgeChunk> terms(view, chunks > 1 ? tile / chunks : tile);
    terms.enter(slot, terms.keys_of(slot));
    Square<A> sums[kGroupChunk];
    for_squares<kGroupChunk>(groups.count, [&](int g) { sums[g] = {}; });
    for (int first = 0, all = squares_for(view.channels); first < all; first += kEdgeChunk) {
      const Chunk chunk{first, all - first < kEdgeChunk ? all - first : kEdgeChunk};
      terms.read_queries(chunk);
      terms.relate(chunk);
      for_squares<kEdgeChunk>(chunk.count, [&](int f) {
        const Square<T> value = narrowed<T>(terms.value(f, chunk.column(f)));
        for_squares<kGroupChunk>(groups.count, [&](int g) {
          view.to_groups.apply(sums[g], value, chunk.first + f, groups.first + g);
        });
      });
    }
    const Picks kept = terms.weighed(terms.edges);
    const Picks skipped = pick([&](int r) { return kept.rows[r] < 0 ? terms.edges.rows[r] : -1; });
    for_squares<kGroupChunk>(groups.count, [&](int g) {
      write(out, kept, groups.column(g), narrowed<T>(sums[g]));
      if (view.skips_missing) write(out, skipped, groups.column(g), Square<T>{});
    });
  }
};

// Calls f(slot) in each slot of a tile, for which `terms` has the weights, and perhaps the
// relations.
template <typename T, typename Terms, typename F>
POINTATTN_TEAM void for_slots(const View<T>& view, Terms& terms, Chunk chunk, bool relates, F f) {
  terms.read_queries(chunk);
  Picks next = terms.keys_of(0);
  for (int64_t slot = 0; slot < view.slots; ++slot) {
    terms.enter(slot, next);
    next = terms.keys_of(slot + 1);
    if (relates) {
      look_ahead(view.k, next, chunk.column(0), chunk.count * kSide);
      terms.relate(chunk);
    }
    terms.weigh(chunk);
    f(slot);
  }
}

// By q and k. A task is one of `tiles` tiles from `first` on, and a chunk of the channels.
template <typename T, Form form>
struct RowSweep {
  using A = Acc<T>;

  View<T> view;
  Table<T> dq, own_dk;   // the second for keys without an index
  Table<A> dk;           // to be added to by atomics; or else
  Table<A> terms_of_dk;  // a row for each slot and each point of these tiles
  int64_t first, tiles;

  int64_t tasks() const { return tiles * Chunk::number(view.channels, kRowChunk); }

  POINTATTN_TEAM void operator()(int64_t task) const {
    const Chunk chunk = Chunk::of(task / tiles, view.channels, kRowChunk);
    const int64_t tile = task % tiles;
    Terms<T, form, kRowChunk> terms(view, first + tile);
    Square<A> sums[kRowChunk];
    for_squares<kRowChunk>(chunk.count, [&](int f) { sums[f] = {}; });
    const bool has_own_dq = form == Form::weighted && dq;
    for_slots(view, terms, chunk, terms.is_curved() || has_own_dq, [&](int64_t slot) {
      for_squares<kRowChunk>(chunk.count, [&](int f) {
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
    for_squares<kRowChunk>(chunk.count, [&](int f) {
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
template <typename T, Form form>
struct SumSweep {
  using A = Acc<T>;

  View<T> view;
  Table<A> dmix;   // (parts, G, C)
  Table<A> dline;  // (parts, 16, 2, C)
  bool is_of_drift;
  int64_t parts;

  int tasks_per_part() const {
    return Chunk::number(view.channels, kSumChunk) * (dmix ? squares_for(view.groups) : 1);
  }

  POINTATTN_TEAM void operator()(int64_t task) const {
    const int64_t part = task % parts;
    const int chunks = Chunk::number(view.channels, kSumChunk), g = task / parts / chunks;
    const Chunk chunk = Chunk::of(task / parts % chunks, view.channels, kSumChunk);
    const bool has_line = form == Form::relation && dline && g == 0;
    Square<A> products[kSumChunk] = {};
    Line<A> sums[kSumChunk] = {};
    for (int64_t tile = part; tile * kSide < view.points; tile += parts) {
      Terms<T, form, kSumChunk> terms(view, tile);
      for_slots(view, terms, chunk, true, [&](int64_t) {
        const Square<T> edge = dmix ? turned(terms.edge(g)) : Square<T>{};
        for_squares<kSumChunk>(chunk.count, [&](int f) {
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
    for_squares<kSumChunk>(chunk.count, [&](int f) {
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
template <typename T, Form form>
struct EncoderSweep {
  using A = Acc<T>;
  static constexpr int kChunk = kEncoderChunk;

  View<T> view;
  Table<A> dhidden;   // (parts, chunks of channels, H, A)
  Table<A> dencoder;  // (parts, C, H)
  int64_t parts;

  int tasks_per_part() const {
    return Chunk::number(view.channels, kChunk) * Chunk::number(view.hidden, kChunk);
  }

  POINTATTN_TEAM void operator()(int64_t task) const {
    const int64_t part = task % parts;
    const int chunks = Chunk::number(view.channels, kChunk), number = task / parts % chunks;
    const Chunk chunk = Chunk::of(number, view.channels, kChunk);
    const Chunk units = Chunk::of(task / parts / chunks, view.hidden, kChunk);
    Square<A> of_hidden[kChunk] = {}, of_encoder[kChunk][kChunk] = {};
    for (int64_t tile = part; tile * kSide < view.points; tile += parts) {
      Terms<T, form, kChunk> terms(view, tile);
      for_slots(view, terms, chunk, terms.is_curved(), [&](int64_t) {
        Square<T> dd[kChunk], turned_dd[kChunk];
        for_squares<kChunk>(chunk.count, [&](int f) {
          dd[f] = narrowed<T>(terms.by_position(f, chunk.column(f)));
          turned_dd[f] = turned(dd[f]);
        });
        const Square<T> offsets = turned(terms.offsets);
        for_squares<kChunk>(units.count, [&](int h) {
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
    for_squares<kChunk>(units.count, [&](int h) {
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
