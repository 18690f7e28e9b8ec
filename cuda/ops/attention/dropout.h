// Dropout of the attention weights. NVRTC can compile this header.
//
// Each query and each key gets a random odd number, which hashes its position with a seed of its
// row and head. A weight is kept if the product of the two, modulo 2^32, reaches a threshold. So a
// weight costs one multiplication in any tiling, and the backward pass needs no stored mask.
#pragma once

#include "common/basics.h"

namespace jaxops::attention {

struct Dropout {
  // (rows, query heads, 2): the seeds of the queries and of the keys. Null without dropout.
  const uint32_t* seeds;
  int rows, heads;
  uint32_t threshold;  // The rate times 2^32, rounded down.
  double keep_scale;   // 1 / (1 - rate)

  JAXOPS_HD bool present() const { return rows > 0; }

  JAXOPS_HD uint32_t QuerySeed(int row, int head) const { return SeedsOf(row, head)[0]; }
  JAXOPS_HD uint32_t KeySeed(int row, int head) const { return SeedsOf(row, head)[1]; }

  JAXOPS_HD static uint32_t Hash(uint32_t seed, int position) {
    return Scramble(seed + position) | 1;
  }

  JAXOPS_HD bool Keeps(uint32_t query_hash, uint32_t key_hash) const {
    return query_hash * key_hash >= threshold;
  }

 private:
  // Under vmap, seeds that are not mapped have fewer rows than the problem, and repeat.
  JAXOPS_HD const uint32_t* SeedsOf(int row, int head) const {
    return seeds + 2 * (int64_t{row < rows ? row : row % rows} * heads + head);
  }
};

}  // namespace jaxops::attention
