// Positions along space-filling curves, of up to kMaxDepth bits an axis.
#pragma once

#include "spatial/curves/kernels.h"

namespace pointattn::spatial::curves {

// Moves bit i to bit 3 i.
POINTATTN_HOST_DEVICE uint64_t spread_bits(uint64_t bits) {
  bits = (bits | bits << 32) & 0x001f00000000ffff;
  bits = (bits | bits << 16) & 0x001f0000ff0000ff;
  bits = (bits | bits << 8) & 0x100f00f00f00f00f;
  bits = (bits | bits << 4) & 0x10c30c30c30c30c3;
  return (bits | bits << 2) & 0x1249249249249249;
}

POINTATTN_HOST_DEVICE uint64_t z_code(uint32_t x, uint32_t y, uint32_t z) {
  return spread_bits(x) << 2 | spread_bits(y) << 1 | spread_bits(z);
}

// Skilling's method (2004). From the top down, each bit of each axis either mirrors the finer bits
// of x or trades them for that axis's own. What remains, interleaved, is the position's Gray code.
POINTATTN_HOST_DEVICE uint64_t hilbert_code(uint32_t x, uint32_t y, uint32_t z, int depth) {
  for (int bit = depth - 1; bit > 0; --bit) {
    const uint32_t finer = (1u << bit) - 1;
    const auto turn = [&](uint32_t& axis) {
      const uint32_t mirrored = axis >> bit & 1 ? finer : 0,
                     traded = (x ^ axis) & (finer ^ mirrored);
      x ^= mirrored | traded;
      axis ^= traded;
    };
    turn(x);
    turn(y);
    turn(z);
  }
  uint64_t code = z_code(x, y, z);
  for (int shift = 1; shift < 64; shift *= 2) code ^= code >> shift;
  return code;
}

}  // namespace pointattn::spatial::curves
