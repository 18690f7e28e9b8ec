// A link in each lane. Only drivers may include this header.
#pragma once

#include "common/lanes.h"
#include "ops/hdbscan/forest.h"

namespace jaxops::hdbscan {

template <class T, class L = Lanes>
struct LaneLinks {
  typename L::template Values<Bits<T>> weights, distances;
  typename L::template Values<uint32_t> rows;

  // `core` is the larger of the two ends'. A link that is not `valid` gets an infinite weight.
  JAXOPS_LANES void Set(int i, bool valid, T core, T distance, uint32_t row) {
    distances[i] = BitCast<Bits<T>>(distance);
    weights[i] = Max(distances[i], BitCast<Bits<T>>(valid ? core : kInfinity<T>));
    rows[i] = row;
  }

  JAXOPS_LANES T LowestWeight() const {
    const Bits<T> lowest = L::Lowest([&](int i) { return weights[i]; });
    return BitCast<T>(Min(lowest, BitCast<Bits<T>>(kInfinity<T>)));
  }

  // The first link of this weight, which must be finite.
  JAXOPS_LANES Link<T> FirstOf(T weight) const {
    const auto bits = BitCast<Bits<T>>(weight);
    const Bits<T> distance =
        L::Lowest([&](int i) { return Only(weights[i] == bits, distances[i]); });
    const uint32_t row = L::Lowest(
        [&](int i) { return Only((weights[i] == bits) & (distances[i] == distance), rows[i]); });
    return {weight, BitCast<T>(distance), static_cast<int32_t>(row)};
  }

  // Returns the lighter of `best` and these links.
  JAXOPS_LANES Link<T> Improve(Link<T> best) const {
    const T weight = LowestWeight();
    return weight <= best.weight && weight < kInfinity<T> ? Min(best, FirstOf(weight)) : best;
  }

  // Drops the link to `row`, and returns its lane.
  JAXOPS_LANES int Remove(uint32_t row) {
    L::Each([&](int i) { weights[i] = Only(rows[i] != row, weights[i]); });
    return L::Lowest([&](int i) { return Only(rows[i] == row, static_cast<uint32_t>(i)); });
  }

 private:
  template <class Word>
  JAXOPS_LANES static Word Only(bool counts, Word word) {
    return word | (Word{counts} - 1);
  }
};

}  // namespace jaxops::hdbscan
