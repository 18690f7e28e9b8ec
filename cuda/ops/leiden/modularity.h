// What a vertex adds to modularity by being in a community, and the choice of the best one.
#pragma once

#include "ops/leiden/constants.h"
#include "ops/leiden/workspace.h"

namespace jaxops::leiden {

struct Modularity {
  double scale;  // The resolution over the total weight.

  // The weight that chance alone would put between a vertex and a community. It has no sum that a
  // compiler could contract, so every device gets the same bits.
  JAXOPS_HD Weight Expected(Weight strength, Weight volume) const {
    constexpr double kMoreThanAnyWeight = Weight{2} << kTotalBits;
    return static_cast<Weight>(Min(scale * strength * volume, kMoreThanAnyWeight));
  }
};

// Random numbers are hashes, so that they do not depend on the thread that asks. This is a
// bijection of `x`, so there are no ties.
JAXOPS_HD inline uint32_t Hash(uint32_t salt, uint32_t x) {
  return Scramble(x * 0x9e3779b9u + salt);
}

// The community with the highest score so far. Ties are broken at random.
class Choice {
 public:
  JAXOPS_HD explicit Choice(uint32_t salt) : salt_(~salt) {}

  JAXOPS_HD void Offer(int32_t community, Weight score) {
    if (score < score_) return;
    const int64_t ticket = uint64_t{Hash(salt_, community)} << 32 | uint32_t(community);
    if (score > score_ || ticket > ticket_) score_ = score, ticket_ = ticket;
  }

  // Gives every thread of the group the best of their choices.
  JAXOPS_HD void Combine(auto& group) {
    const Weight best = group.Max(score_);
    ticket_ = group.Max(score_ == best ? ticket_ : kLowest);
    score_ = best;
  }

  JAXOPS_HD Weight score() const { return score_; }
  JAXOPS_HD int32_t community() const { return static_cast<int32_t>(ticket_); }

 private:
  static constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();

  uint32_t salt_;
  Weight score_ = kLowest;
  int64_t ticket_ = kLowest;
};

}  // namespace jaxops::leiden
