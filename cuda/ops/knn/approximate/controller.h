// Decides on the device what the search does next, from the recall of the sampled queries.
#pragma once

#include "ops/knn/approximate/plan.h"

namespace jaxops::knn::approximate {

// Counts of the sampled queries, from their exact search.
struct SampleCounts {
  int32_t all;      // Those that have neighbours.
  int32_t too_few;  // With fewer than are wanted.
  int32_t scanned;
  int32_t tied;  // With so many near ties that a short list of the lean filter might overflow.
};

// What each probe of the first batch will do for the sampled queries.
struct Forecast {
  int32_t neighbors[Plan::kMaxBatch + 1];  // The true ones that it reaches. The last is the rest.
  int64_t training_rows[Plan::kMaxBatch];  // In the leaves that it visits.
  int32_t all_training_rows;
  int32_t near_leaves, far_leaves;  // Among random pairs of a query and a leaf.
};

// Sums over the lists of the sampled queries.
struct Tally {
  int64_t misses, squared_misses, short_lists;
};

class Controller {
 public:
  // The conditions of the steps.
  bool probes = false, joins = false, has_succeeded = false, has_given_up = false;
  bool uses_short_lists = false, works_in_parts = false;

  // The steps add to these.
  SampleCounts samples{};
  Forecast forecast{};
  Tally tally{};

  // Gives up before any row is assigned to a leaf, if the forecast is poor. The exact search would
  // prune by `groups` groups.
  JAXOPS_HD void Begin(const Plan& plan, int groups) {
    if (groups > 0) unpruned_ = UnprunedShare(groups);
    // Look at as many probes as take the time of the exact search.
    const float all_pairs = static_cast<float>(samples.all) * forecast.all_training_rows;
    float share = forecast.training_rows[0] / all_pairs, misses = 0;
    int probe = 1;
    for (; probe < plan.batch; ++probe) {
      const float with_next = share + forecast.training_rows[probe] / all_pairs;
      if (with_next > plan.ShareFor(ExactCost(plan))) break;
      share = with_next;
    }
    foreseen_probes_ = probe;
    for (; probe <= plan.batch; ++probe) misses += forecast.neighbors[probe];
    const bool can_confirm =
        samples.all > 0 && samples.too_few == 0 && MaxMiss(plan, {}) <= 1 - plan.recall_target;

    has_given_up = !can_confirm || IsHopeless(plan, 1 - misses / Trials(plan), share);
    probes = !has_given_up;
  }

  // Gives up before a probe that visits a huge leaf. The last two are the active rows.
  JAXOPS_HD void Afford(const Plan& plan, int64_t next_pairs, float queries, float rows) {
    has_given_up =
        next_pairs / (queries * rows) > plan.ShareFor(plan.exact_cost) / 2 && !ExactSearchScans();
    probes = !has_given_up;
  }

  // Reads and clears the tally. `pairs` has those of each probe, of which `done` have run. The last
  // two are the active rows.
  JAXOPS_HD void Decide(const Plan& plan, const int64_t* pairs, int done, float queries,
                        float rows) {
    while (counted_probes_ < done) pairs_ += pairs[counted_probes_++];
    const float miss = Miss(plan, tally), share = pairs_ / (queries * rows);
    const float needed = std::log(MaxMiss(plan, tally) / (1 - plan.recall_target));
    const bool has_joined = joins;
    if (has_joined) {
      LearnFromJoin(miss);
    } else {
      LearnFromProbes(done > 1, miss, share, pairs_ / queries + done * plan.visit_cost);
    }
    miss_ = miss, share_ = share;

    // A short list is scanned, which is slow, and a second probe fills those of tiny leaves.
    const bool lists_are_full = tally.short_lists == 0 && (done > 1 || share > kLargeShare);
    has_succeeded = needed <= 0 && lists_are_full;
    has_given_up = !has_succeeded && done >= foreseen_probes_ && IsHopeless(plan, 1 - miss, share);
    joins = !has_succeeded && !has_given_up && !has_joined && plan.can_join && done > 1 &&
            JoinPays(plan, needed);
    has_given_up |= !has_succeeded && !joins && done == plan.max_probes;
    probes = !has_succeeded && !has_given_up;
    tally = {};
  }

  // Working in parts takes up to twice as long, and a list that overflows thirty times as long.
  JAXOPS_HD void ChooseExactForm() {
    works_in_parts = has_given_up && samples.tied * 30 > samples.all;
    uses_short_lists = has_given_up && !works_in_parts;
  }

  JAXOPS_HD float share() const { return share_; }

 private:
  // The search stops at the first measurement that passes, so a margin of one would be too lucky.
  static constexpr float kStandardErrors = 2;
  static constexpr float kLargeShare = 0.05f;

  JAXOPS_HD float Trials(const Plan& plan) const {
    return static_cast<float>(samples.all) * plan.others;
  }

  // The share of the true neighbours that are missed, and an upper bound on it. The added terms
  // keep a sample without misses from proving more than it can.
  JAXOPS_HD float Miss(const Plan& plan, Tally sums) const {
    return (sums.misses + 0.5f) / (Trials(plan) + 1);
  }

  JAXOPS_HD float MaxMiss(const Plan& plan, Tally sums) const {
    const float scatter = sums.squared_misses - 1.0 * sums.misses * sums.misses / samples.all;
    return Miss(plan, sums) + kStandardErrors * std::sqrt(scatter + plan.others) / Trials(plan);
  }

  // Pruning skips nearly all the far leaves of separate clusters, and few of those of a continuum.
  // A cluster that gets no group of its own spoils those of others.
  JAXOPS_HD float UnprunedShare(int groups) const {
    constexpr float kMinGroupsVisited = 4;
    const float near = static_cast<float>(forecast.near_leaves) /
                       Max(forecast.near_leaves + forecast.far_leaves, 1);
    const float spoilt = 2 * std::exp(-groups * near);
    return Clamp(Max(near * (1 + 15 * near), spoilt), kMinGroupsVisited / groups, 1);
  }

  JAXOPS_HD float ExactCost(const Plan& plan) const {
    return unpruned_ * plan.exact_cost + plan.exact_overhead;
  }

  // Where the filter cannot tell rows apart, the exact search is a scan, and thirty times slower.
  JAXOPS_HD bool ExactSearchScans() const { return samples.scanned * 10 > samples.all; }

  // Close to the quantile function of the normal distribution.
  JAXOPS_HD static float Probit(float p) {
    p = Clamp(p, 0, 1);
    return 4.91f * (std::pow(p, 0.14f) - std::pow(1 - p, 0.14f));
  }

  // A gain is the fall in the logarithm of the misses. Once most neighbours are known, a join gains
  // less than the one before it.
  JAXOPS_HD void LearnFromJoin(float miss) {
    join_yield_ = (miss > 0.3f ? 1 : 0.65f) * std::log(miss_ / miss) / (1 - miss_);
    hope_ = kHope / 2;
  }

  // The sums forget their past, since the first probes gain the most.
  JAXOPS_HD void LearnFromProbes(bool has_past, float miss, float share, float total_cost) {
    constexpr int kMinMisses = 100;  // Fewer give too noisy a slope.
    probe_gain_ = 0.3f * probe_gain_ + std::log(miss_ / miss);
    probe_cost_ = 0.3f * probe_cost_ + total_cost - total_cost_;
    total_cost_ = total_cost;
    if (!has_past || tally.misses < kMinMisses) return;
    recall_rise_ = 0.6f * recall_rise_ + Probit(1 - miss) - Probit(1 - miss_);
    share_rise_ = 0.6f * share_rise_ + Probit(share / unpruned_) - Probit(share_ / unpruned_);
  }

  // A join that would end the search competes with all the probes that would, whose misses fall as
  // a power of their cost. Any other competes with the next probe.
  JAXOPS_HD bool JoinPays(const Plan& plan, float needed) const {
    const float gain = join_yield_ * (1 - miss_), rate = probe_gain_ / probe_cost_;
    if (needed > gain || rate <= 0) return gain > rate * plan.join_cost;
    return total_cost_ * std::expm1(needed / (rate * total_cost_)) > plan.join_cost;
  }

  // Whether the steps that remain would take longer than the exact search. Recall against the
  // share of pairs is an ROC curve, and on probit axes such a curve is nearly a line. Up to half of
  // the time goes to joins, each of which adds half as much as the one before.
  JAXOPS_HD bool IsHopeless(const Plan& plan, float recall, float share) const {
    constexpr float kMaxJoins = 4;
    const float budget = ExactCost(plan);
    const float joins = plan.can_join ? Min(budget / 2 / plan.join_cost, kMaxJoins) : 0;
    const float final_share = share + plan.ShareFor(budget - joins * plan.join_cost);
    const float slope = Clamp(recall_rise_ / share_rise_, 0, 1.5f);
    const float reach = slope * (Probit(final_share / unpruned_) - Probit(share / unpruned_)) +
                        hope_ * (1 - std::exp2(-joins));
    return Probit(plan.recall_target) - Probit(recall) > reach && !ExactSearchScans();
  }

  // What any number of joins may still add, in probits.
  static constexpr float kHope = 0.6f;
  float hope_ = kHope;

  float unpruned_ = 1;       // The share of the pairs that the exact search would have to multiply.
  int foreseen_probes_ = 0;  // Until then, the forecast knows better than any extrapolation.
  int counted_probes_ = 0;
  int64_t pairs_ = 0;
  float miss_ = 1, share_ = 0;
  float join_yield_ = 1.6f;  // The gain of a join, over the recall before it.
  float probe_gain_ = 0, probe_cost_ = 0, total_cost_ = 0;
  float recall_rise_ = 0.2f, share_rise_ = 0.2f;
};

}  // namespace jaxops::knn::approximate
