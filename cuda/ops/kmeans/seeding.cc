// k-means++ would read all rows once for each centre. Here a *round* reads them once, draws a
// sample by their costs, and chooses many centres from that sample (see greedy.h).
#include "ops/kmeans/seeding.h"

#include <numbers>

#include "common/slicer.h"
#include "ops/distances/pairwise.h"
#include "ops/kmeans/costs.h"
#include "ops/kmeans/greedy.h"
#include "ops/kmeans/loops.h"

namespace jaxops::kmeans {
namespace {

struct SeedingRound {
  static constexpr int kMaxCentres = 128, kSamplesPerCentre = kMaxSamples / kMaxCentres;

  int first, count, samples, candidates;

  // The costs change fastest at the start. The last rounds are short too, so that they can find a
  // small cluster that the samples before them missed.
  static SeedingRound From(int first, int clusters, int64_t rows) {
    const int count = Min<int64_t>(
        Min(3 * int64_t{first}, CeilDiv(3 * int64_t{clusters - first}, 4)), kMaxCentres);
    const int samples =
        RoundUp(Min<int64_t>(Max(kSamplesPerCentre * count, 2048), 4 * rows), kSampleStep);
    return {first, count, samples, Min(kTrials * (count + 8), samples)};
  }
};

template <class T>
struct Seeds {
  Assignment<T> assignment;
  Costs costs;
  Batched<const uint32_t> seeds;
  int clusters;
  T* all_centres;

  static Seeds Take(const Seeding& op, Arena& scratch) {
    const auto rows = Rows<T>::Of(op.centres.batch, op.x, op.weights, op.where);
    const int clusters = op.centres.dim(0);
    int32_t* labels = scratch.take<int32_t>(rows.batch * rows.points.count);
    return {Assignment<T>::Take(scratch, Device::kPlatform, rows,
                                Min(clusters, SeedingRound::kMaxCentres), labels),
            Costs::Take(scratch, rows.batch, rows.points.count), op.seed.batched<const uint32_t>(),
            clusters, op.centres.as<T>()};
  }

  JAXOPS_HD int64_t dims() const { return assignment.rows.points.dims; }
  JAXOPS_HD T* centre(int64_t element, int64_t i) const {
    return all_centres + (element * clusters + i) * dims();
  }
  Points<T> centres(int first, int count) const {
    return {centre(0, first), count, dims(), clusters};
  }

  // The row, or -1 if all rows lie on centres.
  JAXOPS_HD int64_t Draw(int64_t element, int first_centre, int i) const {
    if (!costs.can_draw(element)) return -1;
    // Steps of the golden ratio cover the rows more evenly than independent draws do.
    const double spot = Uniform01(*seeds[element], 2 * first_centre, 0) + i * std::numbers::phi;
    return costs.Draw(element, spot - std::floor(spot));
  }
};

// The scratch of one round.
template <class T>
struct Sample {
  distances::PairwiseDistances pairwise;
  T* inverses;
  int32_t* choices;

  static Sample Take(const Seeding& op, SeedingRound round, Arena& scratch) {
    const int64_t batch = op.centres.batch, dims = op.x.dim(1);
    const auto matrix = [&](int64_t rows, int64_t columns) {
      return Array{
          scratch.take<T>(batch * rows * columns), op.x.dtype, batch, {rows, columns}, true};
    };
    return {{matrix(round.candidates, dims), matrix(round.samples, dims),
             distances::Metric::kEuclidean, matrix(round.candidates, round.samples)},
            scratch.take<T>(batch * round.samples),
            scratch.take<int32_t>(batch * round.count)};
  }
};

template <class T>
void DrawFirst(const Device& device, const Seeds<T> job) {
  ComputeCosts(device, {}, job.costs, job.assignment, job.centres(0, 0));
  ForEachItem(device, {}, job.assignment.rows.batch, job.dims(),
              [=] JAXOPS_ON_DEVICE(int64_t element, int64_t j) {
                const int64_t row = job.Draw(element, 0, 0);
                job.centre(element, 0)[j] =
                    row < 0 ? kNaN<T> : job.assignment.rows.at(element, row)[j];
              });
}

template <class T>
void RunRound(const Device& device, const Seeds<T> job, const SeedingRound round,
              const Sample<T>& sample, Arena scratch) {
  const Rows<T> rows = job.assignment.rows;
  const int64_t dims = job.dims();
  T *const candidates = sample.pairwise.x.template as<T>(),
           *const samples = sample.pairwise.y.template as<T>(), *const inverses = sample.inverses;
  int32_t* const choices = sample.choices;
  ForEachItemInGroups(
      device, {}, rows.batch, round.samples, [=] JAXOPS_ON_DEVICE(int64_t element, int64_t i) {
        const int64_t row = job.Draw(element, round.first, i);
        const T* from = row < 0 ? job.centre(element, 0) : rows.at(element, row);
        for (int64_t j = Group{}.rank(); j < dims; j += Group::kSize) {
          samples[(element * round.samples + i) * dims + j] = from[j];
          if (i < round.candidates)
            candidates[(element * round.candidates + i) * dims + j] = from[j];
        }
        if (Group{}.rank() > 0) return;
        inverses[element * round.samples + i] =
            row < 0 ? 0 : 1 / std::sqrt(job.costs.squares[element * rows.points.count + row]);
      });
  sample.pairwise.Run(device, scratch);
  ChooseGreedily(
      device, Greedy<T>{rows.batch, round.samples, round.candidates, round.first, round.count,
                        job.seeds, sample.pairwise.distances.template as<T>(), inverses, choices});
  ForEachItem(device, {}, rows.batch, round.count * dims,
              [=] JAXOPS_ON_DEVICE(int64_t element, int64_t i) {
                const int64_t choice =
                    element * round.candidates + choices[element * round.count + i / dims];
                job.centre(element, round.first)[i] = candidates[choice * dims + i % dims];
              });
}

template <class T>
void ChooseCentres(const Device& device, const Seeding& op, Arena scratch) {
  const Seeds<T> job = Seeds<T>::Take(op, scratch);
  RoundRows(device, job.assignment);
  DrawFirst(device, job);
  for (int added = 0, first = 1; first < job.clusters;) {
    const Points<T> centres = job.centres(added, first - added);
    Assign(device, {}, job.assignment, centres);
    ComputeCosts(device, {}, job.costs, job.assignment, centres,
                 added == 0 ? Centres::kAll : Centres::kAdded);
    const SeedingRound round = SeedingRound::From(first, job.clusters, op.x.dim(0));
    Arena rest = scratch;
    const Sample<T> sample = Sample<T>::Take(op, round, rest);
    RunRound(device, job, round, sample, rest);
    added = first, first += round.count;
    Checkpoint(device, 1.0 * first / job.clusters);
  }
}

}  // namespace

int64_t Seeding::ScratchBytes(const Device& device) const {
  return WithReal(x.dtype, [&]<class T>(T) {
    Arena counter;
    const int clusters = Seeds<T>::Take(*this, counter).clusters;
    int64_t bytes = counter.used();
    for (int first = 1; first < clusters;) {
      const SeedingRound round = SeedingRound::From(first, clusters, x.dim(0));
      Arena rest = counter;
      const Sample<T> sample = Sample<T>::Take(*this, round, rest);
      bytes = Max(bytes, rest.used() + sample.pairwise.ScratchBytes(device));
      first += round.count;
    }
    return bytes;
  });
}

void Seeding::Run(const Device& device, Arena scratch) const {
  WithReal(x.dtype, [&]<class T>(T) { ChooseCentres<T>(device, *this, scratch); });
}

}  // namespace jaxops::kmeans
