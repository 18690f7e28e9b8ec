// Decides on the device what the search does next, from the recall of the sampled queries.
#pragma once

#include <cstdio>

#include "ops/knn/approximate/plan.h"

namespace jaxops::knn::approximate {

// Sums over the sampled queries that have neighbours.
struct Tally {
  int64_t misses, squared_misses, short_lists;
};

struct Forecast {
  // How many true neighbours each probe of the first batch reaches, and then how many are left.
  int32_t neighbors[Plan::kMaxBatch + 1];
  int32_t near_leaves, far_leaves;  // Among random pairs of a query and a leaf.
};

class Controller {
 public:
  // The conditions of the steps.
  bool probes = true, joins = false, has_succeeded = false, has_given_up = false;
  bool uses_short_lists = false, works_in_parts = false;
  Tally tally{};
  int64_t pairs = 0;  // Of all the probes so far.
  // From the exact search of the sample: the queries with neighbours, with too few, scanned, and
  // with so many near ties that a short list might overflow.
  int32_t samples = 0, short_samples = 0, scanned_samples = 0, tied_samples = 0;
  Forecast forecast{};
  bool debug = false;

  // Gives up before any row is assigned to a leaf, if the forecast is poor. The exact search would
  // prune by `groups` groups.
  JAXOPS_HD void Begin(const Plan& plan, int groups) {
    constexpr float kMaxPrunable = 0.5f, kMinGroupsVisited = 4;
    const float near = static_cast<float>(forecast.near_leaves) /
                       Max(forecast.near_leaves + forecast.far_leaves, 1);
    if (groups > 0 && near < kMaxPrunable) unpruned_ = Max(near, kMinGroupsVisited / groups);
    const int first_probes =
        Clamp<int>(std::ceil(plan.leaves * unpruned_ * plan.break_even / 2), 1, plan.batch);
    float misses = 0;
    for (int probe = first_probes; probe <= plan.batch; ++probe)
      misses += forecast.neighbors[probe];
    const float recall = 1 - misses / (samples * plan.others);
    if (debug)
      printf("  forecast %d probes: %.4f scanned %d near %.4f\n", first_probes, recall,
             scanned_samples, near);
    has_given_up = samples == 0 || short_samples > 0 ||
                   IsHopeless(plan, recall, static_cast<float>(first_probes) / plan.leaves);
    probes = !has_given_up;
  }

  // Reads and clears the tally. `done` counts the probes, and the other two are the active rows.
  JAXOPS_HD void Decide(const Plan& plan, int done, float queries, float rows) {
    const Tally sums = tally;
    const float trials = static_cast<float>(samples) * plan.others;
    // The added terms keep a sample without misses from proving anything that it cannot.
    const float miss = (sums.misses + 0.5f) / (trials + 1);
    const double scatter = sums.squared_misses - 1.0 * sums.misses * sums.misses / samples;
    const float max_miss =
        miss + kStandardErrors * std::sqrt(static_cast<float>(scatter) + plan.others) / trials;
    const float share = pairs / (queries * rows),
                needed = std::log(max_miss / (1 - plan.recall_target));
    const bool has_joined = joins;
    tally = {};
    if (debug)
      printf("  p %d %s recall %.4f (min %.4f) share %.4f pairs/q %.0f\n", done,
             joins ? "join " : "probe", 1 - miss, 1 - max_miss, share, pairs / queries);
    has_joined ? LearnFromJoin(miss)
               : LearnFromProbes(plan, done, queries, miss, share, sums.misses);
    miss_ = miss, share_ = share;

    // A short list is scanned, which is slow, and a second probe fills those of tiny leaves.
    const bool lists_are_full = sums.short_lists == 0 && (done > 1 || share > kLargeShare);
    has_succeeded = needed <= 0 && lists_are_full;
    has_given_up = !has_succeeded && IsHopeless(plan, 1 - miss, share);
    joins = !has_succeeded && !has_given_up && !has_joined && plan.can_join && done > 1 &&
            Min(join_yield_ * (1 - miss), needed) / plan.join_cost > probe_gain_ / probe_cost_;
    has_given_up |= !has_succeeded && !joins && done == plan.max_probes;
    probes = !has_succeeded && !has_given_up;
  }

  // Working in parts takes up to twice as long, and a list that overflows thirty times as long.
  JAXOPS_HD void ChooseExactForm() {
    works_in_parts = has_given_up && tied_samples * 30 > samples;
    uses_short_lists = has_given_up && !works_in_parts;
  }

  JAXOPS_HD float share() const { return share_; }

 private:
  // The search stops at the first measurement that passes, so a margin of one would be too lucky.
  static constexpr float kStandardErrors = 2;
  static constexpr float kLargeShare = 0.05f;

  // Close to the quantile function of the normal distribution.
  JAXOPS_HD static float Probit(float p) {
    p = Clamp(p, 0, 1);
    return 4.91f * (std::pow(p, 0.14f) - std::pow(1 - p, 0.14f));
  }

  // A gain is the fall in the logarithm of the misses. A join finds less than the one before it.
  JAXOPS_HD void LearnFromJoin(float miss) {
    join_yield_ = (miss > 0.3f ? 1 : 0.5f) * std::log(miss_ / miss) / (1 - miss_);
    hope_ = kHopeAfterJoin;
  }

  JAXOPS_HD void LearnFromProbes(const Plan& plan, int done, float queries, float miss, float share,
                                 int64_t misses) {
    constexpr float kMemory = 0.3f;
    constexpr int kMinMisses = 100;  // Fewer give too noisy a slope.
    probe_gain_ = kMemory * probe_gain_ + std::log(miss_ / miss);
    probe_cost_ = kMemory * probe_cost_ + (pairs - pairs_before_) / queries +
                  (done - done_) * plan.visit_cost;
    if (done_ > 0 && misses >= kMinMisses) {
      recall_rise_ = recall_rise_ * 0.6f + Probit(1 - miss) - Probit(1 - miss_);
      share_rise_ = share_rise_ * 0.6f + Probit(share / unpruned_) - Probit(share_ / unpruned_);
    }
    pairs_before_ = pairs, done_ = done;
  }

  // Whether the probes that remain would take longer than the exact search. Recall against the
  // share of pairs is an ROC curve, and on probit axes such a curve is nearly a line.
  JAXOPS_HD bool IsHopeless(const Plan& plan, float recall, float share) const {
    // Where the filter cannot tell rows apart, the exact search is a scan, and thirty times slower.
    if (scanned_samples * 10 > samples) return false;
    const float slope = Clamp(recall_rise_ / share_rise_, 0, 1);
    const float reach =
        slope * (Probit(share / unpruned_ + plan.break_even) - Probit(share / unpruned_));
    const float distance = Probit(plan.recall_target) - Probit(recall);
    return distance > reach + (plan.can_join ? hope_ : 0);
  }

  // What joins may still add, in probits.
  static constexpr float kHopeAfterJoin = 0.4f;
  float hope_ = 0.9f;

  float unpruned_ = 1;  // The share of the pairs that the exact search would have to multiply.
  float miss_ = 1, share_ = 0;
  int done_ = 0;
  int64_t pairs_before_ = 0;
  float join_yield_ = 1.3f;  // The gain of a join, over the recall before it.
  float probe_gain_ = 0, probe_cost_ = 0;
  float recall_rise_ = 0.2f, share_rise_ = 0.2f;
};

}  // namespace jaxops::knn::approximate
