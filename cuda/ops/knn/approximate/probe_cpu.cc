// Probes on the CPU. A thread takes a few tasks, and sweeps a leaf with one panel of queries at a
// time. Meanwhile it prefetches the queries of the next panel.
#include <span>

#include "common/cpu/threads.h"
#include "ops/knn/approximate/int16_cpu.h"
#include "ops/knn/approximate/lists_cpu.h"
#include "ops/knn/approximate/probe.h"

namespace jaxops::knn::approximate {
namespace {

template <class T, int kBytes>
class Prober {
 public:
  explicit Prober(const Probe<T>& probe)
      : probe_(probe),
        depth_(probe.leaves.depth),
        panel_(probe.queries.points.dims, depth_),
        zeros_(depth_),
        row_(depth_),
        quantized_(kWidth * depth_) {}

  void Run(std::span<const Task> tasks) {
    std::vector<Task> panels;
    for (const Task task : tasks) {
      if (probe_.leaves.size(task.leaf) == 0) continue;
      for (int first = 0; first < task.count; first += kWidth)
        panels.push_back({task.leaf, task.first + first, Min(task.count - first, kWidth)});
    }
    for (size_t i = 0; i < panels.size(); ++i) {
      if (i + 1 < panels.size()) Foresee(panels[i + 1]);
      Search(panels[i]);
    }
  }

 private:
  static constexpr int kWidth = Panel<kBytes>::kWidth;

  void Foresee(Task task) {
    const Points<T>& points = probe_.queries.points;
    for (int i = 0; i < task.count; ++i) {
      const int32_t visitor = Visitor(task, i);
      if (Query(visitor) < 0) continue;
      lookahead_.Add(points[Query(visitor)].values, points.dims);
      lookahead_.Add(probe_.lists[visitor], probe_.lists.length);
    }
  }

  void Search(Task task) {
    bool is_live = false;
    for (int lane = 0; lane < kWidth; ++lane) is_live |= LoadQuery(task, lane);
    if (!is_live) return;
    panel_.Load(quantized_.data(), task.count);
    const Leaves& leaves = probe_.leaves;
    const int64_t start = leaves.starts[task.leaf];
    const QuantizedRows members{leaves.elements + start * depth_, leaves.units + start,
                                leaves.half_norms + start};
    const float* member_limits = probe_.mirror.limits ? probe_.mirror.limits + start : nullptr;
    lookahead_.SpreadOver(panel_.Steps(leaves.size(task.leaf)));
    panel_.Sweep(members, leaves.size(task.leaf), member_limits, lookahead_,
                 [&](int lane, int member, float distance) {
                   Offer(lane, {distance, leaves.members[start + member]});
                   if (member_limits && distance < member_limits[member])
                     probe_.mirror.Post(start + member, {distance, visitors_[lane]});
                 });
  }

  int32_t Visitor(Task task, int i) const {
    return probe_.visits.queries ? probe_.visits.queries[task.first + i] : task.first + i;
  }

  int32_t Query(int32_t visitor) const { return probe_.subset ? probe_.subset[visitor] : visitor; }

  bool LoadQuery(Task task, int lane) {
    panel_.limits[lane] = -kInfinity<float>, panel_.offsets[lane] = kInfinity<float>;
    if (lane >= task.count) return false;
    const int32_t visitor = visitors_[lane] = Visitor(task, lane);
    floors_[lane] = probe_.floors ? probe_.floors[visitor] : -kInfinity<float>;
    if (Query(visitor) < 0 || floors_[lane] == kInfinity<float>) return false;
    const float* centre = probe_.leaves.centre(task.leaf);
    ReadRow(probe_.queries, Query(visitor), probe_.is_dot ? zeros_.data() : centre, row_.data());
    const Quantized quantized = Quantize(row_.data(), depth_, &quantized_[lane * depth_]);
    panel_.units[lane] = quantized.unit;
    panel_.offsets[lane] = probe_.is_dot
                               ? -SumOver(depth_, [&](int j) { return row_[j] * centre[j]; })
                               : quantized.half_norm;
    panel_.limits[lane] = probe_.lists.limit(visitor);
    return true;
  }

  void Offer(int lane, Entry entry) {
    const int32_t visitor = visitors_[lane];
    const VectorList<kBytes> list(probe_.lists, visitor);
    if (entry.distance >= panel_.limits[lane] || entry.distance <= floors_[lane] ||
        (probe_.skips_own_row && entry.row == visitor) ||
        (probe_.may_repeat && list.Contains(entry.row))) {
      return;
    }
    list.Insert(entry);
    panel_.limits[lane] = probe_.lists.limit(visitor);
  }

  const Probe<T> probe_;
  const int depth_;
  Panel<kBytes> panel_;
  Lookahead lookahead_;
  LineVector<float> zeros_, row_;
  LineVector<uint16_t> quantized_;
  int32_t visitors_[kWidth];
  float floors_[kWidth];
};

}  // namespace

template <class T>
void PackLeaves(const Cpu& cpu, const Packing<T>& packing) {
  const Leaves& leaves = packing.leaves;
  if (!packing.condition.holds()) return;
  ParallelFor(
      cpu, leaves.starts[leaves.count], GrainFor(leaves.depth), [&](int64_t begin, int64_t end) {
        LineVector<float> row(leaves.depth);
        WithSimd([&](auto) {
          int leaf = leaves.LeafAt(begin);
          for (int64_t position = begin; position < end; ++position) {
            while (leaves.starts[leaf + 1] <= position) ++leaf;
            const int32_t ahead = leaves.members[Min(position + 4, end - 1)];
            __builtin_prefetch(packing.rows.points[ahead].values);
            ReadRow(packing.rows, leaves.members[position], leaves.centre(leaf), row.data());
            const Quantized quantized =
                Quantize(row.data(), leaves.depth, leaves.elements + position * leaves.depth);
            leaves.units[position] = quantized.unit;
            leaves.half_norms[position] = packing.is_dot ? 0 : quantized.half_norm;
          }
        });
      });
}

template <class T>
void RunProbe(const Cpu& cpu, const Probe<T>& probe, int64_t) {
  if (!probe.condition.holds()) return;
  // The first panel of a chunk is not prefetched, so chunks are as long as the balance allows.
  const int64_t tasks = probe.visits.queue->count;
  const int64_t grain = Clamp(tasks / (16 * Max<int64_t>(cpu.threads, 1)), 1, 8);
  ParallelFor(cpu, tasks, grain, [&](int64_t begin, int64_t end) {
    WithPairProducts([&](auto bytes) {
      Prober<T, bytes()>(probe).Run({probe.visits.tasks + begin, probe.visits.tasks + end});
    });
  });
}

template void PackLeaves(const Cpu&, const Packing<float>&);
template void PackLeaves(const Cpu&, const Packing<double>&);
template void RunProbe(const Cpu&, const Probe<float>&, int64_t);
template void RunProbe(const Cpu&, const Probe<double>&, int64_t);

}  // namespace jaxops::knn::approximate
