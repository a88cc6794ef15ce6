// Without vector tables, the atomics into key rows bound the backward pass. Clustered rows share
// most of their keys, so a warp collects its recent edges in a list per key, and adds each list's
// sum once.
//
// Shared: per warp, the scaled q and the gradient of its recent rows, and a node per recent edge.
//         A hash table finds a key's last node. Keys that collide there only start further lists.
#pragma once

#include "attention/graph/cuda/hubs.cuh"
#include "attention/graph/cuda/sweep.cuh"

namespace pointattn::attention::graph {

template <typename T>
class KeyLists {
  using A = Acc<T>;
  static constexpr int V = kSumWidth<T>;
  static constexpr int kNodes = 256, kSlotBits = 10, kRowPacks = 128;

  struct alignas(16) Node {
    A weight, logit_grad;
    int key;
    int16_t row;   // where its packs begin
    int16_t next;  // or -1
  };

  struct Shared {
    Node nodes[kNodes];
    Channels<T> queries[kRowPacks], douts[kRowPacks];
    uint8_t last[1 << kSlotBits], firsts[kNodes];
  };

 public:
  static constexpr int kWarpBytes = sizeof(Shared);

  // How many consecutive rows a warp should take.
  static int chained_rows(const GraphView<T>& view) { return std::min(16, kRowPacks / view.lanes); }

  // The block's shared memory for it begins at `memory`.
  __device__ __forceinline__ KeyLists(const Place& place, const KeyAdder<A, V>& adder, char* memory)
      : place_(place), adder_(adder), shared_(reinterpret_cast<Shared*>(memory)[Place::warp()]) {}

  // Takes the thread's channels of its team's row. The whole warp calls this and the others.
  __device__ __forceinline__ void begin_task(const Task& task, const Channels<T>& q,
                                             const Channels<T>& dout) {
    const int team_bits = __popc(task.team - 1), packs = kWarp * place_.lanes >> team_bits;
    if (row_packs_ + packs > kRowPacks) {
      flush();
      row_packs_ = 0;
    }
    own_row_ = row_packs_ + (lane() >> team_bits) * place_.lanes;
    row_packs_ += packs;
    if ((lane() & (task.team - 1)) >= place_.lanes) return;
    shared_.queries[own_row_ + place_.member] = q;
    shared_.douts[own_row_ + place_.member] = dout;
  }

  // Takes each lane's own edge of a batch, unless its key is -1.
  __device__ __forceinline__ void add(int key, A weight, A logit_grad) {
    const unsigned present = __ballot_sync(kAllLanes, key >= 0), below = (1u << lane()) - 1;
    if (nodes_ + __popc(present) > kNodes) flush();
    // Of the keys that meet in a slot only the first may use it, so that it has one writer.
    const unsigned slot = static_cast<uint32_t>(key) * 0x9e3779b1u >> (32 - kSlotBits);
    const unsigned rivals = __match_any_sync(kAllLanes, key < 0 ? ~0u : slot);
    const bool has_slot = key == __shfl_sync(kAllLanes, key, __ffs(rivals) - 1);
    const unsigned winners = __ballot_sync(kAllLanes, has_slot);
    const unsigned peers = has_slot ? rivals & winners : 0;
    const unsigned later = peers & ~below << 1;
    const int node = nodes_ + __popc(present & below);
    const int next = later ? nodes_ + __popc(present & ((later & -later) - 1)) : -1;
    uint8_t& last = shared_.last[slot];

    // A slot may be stale. But if it names a recent node with this key, that key wrote it last.
    bool starts = key >= 0 && !(peers & below);
    const int before = last;
    if (starts && has_slot && before < nodes_ && shared_.nodes[before].key == key) {
      shared_.nodes[before].next = node;
      starts = false;
    }
    const unsigned starters = __ballot_sync(kAllLanes, starts);
    if (starts) shared_.firsts[lists_ + __popc(starters & below)] = node;
    __syncwarp();
    if (key >= 0) {
      shared_.nodes[node] = {weight, logit_grad, key, int16_t(own_row_), int16_t(next)};
      if (has_slot && !later) last = node;
    }
    __syncwarp();
    nodes_ += __popc(present);
    lists_ += __popc(starters);
  }

  // Adds and forgets the lists. A group walks one, and then takes the first that is left.
  __device__ __forceinline__ void flush() {
    __syncwarp();
    const unsigned groups_below = (1u << (lane() - place_.member)) - 1;
    Channels<T> dk = {}, dv = {};
    int at = -1;
    for (int taken = 0;;) {
      const unsigned idle = __ballot_sync(kAllLanes, at < 0 && place_.member == 0);
      if (const int list = taken + __popc(idle & groups_below); at < 0 && list < lists_) {
        at = shared_.firsts[list];
      }
      taken += __popc(idle);
      if (!__any_sync(kAllLanes, at >= 0)) break;
      const Node node = shared_.nodes[max(at, 0)];
      dk = dk + Channels<T>(shared_.queries[node.row + place_.member]) * node.logit_grad;
      dv = dv + Channels<T>(shared_.douts[node.row + place_.member]) * node.weight;
      if (at >= 0 && node.next < 0 && place_.active) adder_.add(node.key, dk, dv);
      at = at < 0 ? -1 : node.next;
      if (at < 0) dk = dv = {};
    }
    __syncwarp();
    nodes_ = lists_ = 0;
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarp; }

  const Place& place_;
  const KeyAdder<A, V>& adder_;
  Shared& shared_;
  int nodes_ = 0, lists_ = 0, row_packs_ = 0, own_row_ = 0;
};

}  // namespace pointattn::attention::graph
