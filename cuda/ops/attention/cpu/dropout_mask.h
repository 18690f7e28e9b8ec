// Applies the dropout mask to the matrices of a pair of tiles.
#pragma once

#include "ops/attention/cpu/tiles.h"

namespace jaxops::attention {

class DropoutMask {
 public:
  explicit DropoutMask(const Dropout& dropout) : dropout_(dropout) {}

  void SetQueries(const QueryTile& tile) {
    if (!dropout_.present()) return;
    lanes_ = tile.lanes();
    tile.ForEachQuery([&](int lane, int token, int head) {
      query_hashes_[lane] = Dropout::Hash(dropout_.QuerySeed(tile.row, head), token);
      key_seeds_[lane] = dropout_.KeySeed(tile.row, head);
    });
  }

  // Multiplies the pairs of a (keys, lanes) matrix by 0 or by 1 / (1 - rate).
  template <class T>
  void Apply(Range keys, Matrix<T>& pairs) const {
    if (!dropout_.present()) return;
    WithLanes<T>(lanes_, [&](int width) {
      const Dropout dropout = dropout_;
      const T scale = dropout.keep_scale;
      for (int key = keys.begin; key < keys.end; ++key) {
        T* pair = pairs[key - keys.begin];
#pragma omp simd
        for (int lane = 0; lane < width; ++lane) {
          const bool kept =
              dropout.Keeps(query_hashes_[lane], Dropout::Hash(key_seeds_[lane], key));
          pair[lane] *= kept ? scale : T{0};
        }
      }
    });
  }

 private:
  const Dropout& dropout_;
  int lanes_ = 0;
  PerLane<uint32_t> query_hashes_ = {}, key_seeds_ = {};
};

}  // namespace jaxops::attention
