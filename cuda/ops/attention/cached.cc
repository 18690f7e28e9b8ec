// Runs cached attention, and the steps around its forward pass.
#include "ops/attention/cached.h"

#include "common/driver.h"
#include "ops/attention/append.h"

namespace jaxops::attention {
namespace {

Problem Describe(const CachedAttention& op) {
  const bool appends = op.key.present;
  AttentionInputs inputs{};
  inputs.query = op.query;
  inputs.key = appends ? op.keys : op.old_keys, inputs.value = appends ? op.values : op.old_values;
  inputs.query_lengths = op.new_lengths;
  (appends ? inputs.query_offset : inputs.key_lengths) = op.lengths;
  inputs.scale = op.scale, inputs.softcap = op.softcap;
  inputs.left = op.left, inputs.right = appends ? 0 : -1;
  inputs.window = op.window, inputs.sinks = op.sinks;
  Problem problem = inputs.Describe(op.out.batch, op.byte_type);
  problem.key.scales = (appends ? op.key_scales : op.old_key_scales).as<float>();
  problem.value.scales = (appends ? op.value_scales : op.old_value_scales).as<float>();
  problem.new_key = HeadsOf(op.key, op.byte_type, op.key_scale);
  problem.new_value = HeadsOf(op.value, op.byte_type, op.value_scale);
  problem.cache_use = !appends   ? CacheUse::kReads
                      : op.rolls ? CacheUse::kRolls
                                 : CacheUse::kAppends;
  problem.new_mask = PairwiseArrayOf(op.mask);
  problem.query_starts = RowIntegersOf(op.starts);
  problem.rows_per_element = op.lengths.dim(0);
  problem.rows = op.out.batch * problem.rows_per_element;
  int64_t capacity = problem.key.tokens;
  if (op.page_table.present) {
    const int pool = inputs.key.dim(0);
    problem.pages = {
        .table = RowIntegersOf(op.page_table), .size = problem.key.tokens, .pool = pool};
    capacity *= problem.pages.table.width;
  }
  const int64_t positions = capacity + (op.rolls ? problem.query.tokens : 0);
  if (positions > kMaxTokens) throw std::length_error("the cache's capacity per row is too large");
  problem.capacity = capacity, problem.keys = positions;
  return problem;
}

struct AppendToken {
  Problem problem;

  template <class Group>
  JAXOPS_HD void operator()(int64_t slot, Group group) const {
    const auto [row, token] = problem.TokenAt(slot);
    Append(problem, row, token, group.rank(), Group::kSize);
  }
};

// Gives NaN to the queries that see a lost token, and no keys to packed slots that no row owns.
struct FinishToken {
  Problem problem;
  ForwardResults results;

  template <class Group>
  JAXOPS_HD void operator()(int64_t slot, Group group) const {
    const auto [row, token] = problem.TokenAt(slot);
    const bool is_lost =
        group.Sum(int{SeesLostToken(problem, row, token, group.rank(), Group::kSize)});
    if (!is_lost && !(problem.is_packed() && token >= problem.QueryCount(row))) return;
    // In every floating-point type, a value with all bits set is a NaN.
    const Heads& out = results.out;
    const auto fill = [&]<class Unit>(Unit unit) {
      Unit* units = reinterpret_cast<Unit*>(out.At(slot, 0));
      for (int64_t i = group.rank(); i < out.slot_bytes() / int{sizeof unit}; i += Group::kSize)
        units[i] = unit;
    };
    const uint32_t word = is_lost ? ~0u : 0;
    out.is_aligned() ? fill(Vector<uint32_t, 4>{word, word, word, word})
                     : fill(static_cast<uint8_t>(word));
    const float residual = is_lost ? kNaN<float> : -kInfinity<float>;
    for (int head = group.rank(); results.log_sum_exp && head < out.heads; head += Group::kSize) {
      if (out.type == FloatType::kFloat64) {
        static_cast<double*>(results.log_sum_exp)[out.Index(slot, head)] = residual;
      } else {
        static_cast<float*>(results.log_sum_exp)[out.Index(slot, head)] = residual;
      }
    }
  }
};

}  // namespace

void Prefill(const Device& device, const Problem& problem, const ForwardResults& results,
             Arena scratch) {
  const int64_t slots = problem.result_slots();
  if (problem.cache_use == CacheUse::kAppends)
    ForEachWithGroup(device, slots, AppendToken{problem});
  Forward(device, problem, results, scratch);
  if (problem.rolls()) ForEachWithGroup(device, slots, AppendToken{problem});
  ForEachWithGroup(device, slots, FinishToken{problem, results});
}

int64_t CachedAttention::ScratchBytes(const Device& device) const {
  return ForwardScratchBytes(device, Describe(*this));
}

void CachedAttention::Run(const Device& device, Arena scratch) const {
  for (const auto& [to, from] :
       {std::pair{&keys, &old_keys}, std::pair{&values, &old_values},
        std::pair{&key_scales, &old_key_scales}, std::pair{&value_scales, &old_value_scales}}) {
    if (to->present && to->data != from->data) Copy(device, to->data, from->data, to->bytes());
  }
  const ForwardResults results{HeadsOf(out), log_sum_exp.data, nullptr};
#ifdef __CUDACC__
  AttendToCache(device, Describe(*this), results, scratch);
#else
  Prefill(device, Describe(*this), results, scratch);
#endif
}

}  // namespace jaxops::attention
