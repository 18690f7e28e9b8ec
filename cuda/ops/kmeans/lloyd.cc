// A *step* labels the rows, moves the centres to the means unless they have settled, and puts the
// centre of each empty cluster on a row that is drawn by its cost. The fit ends with the first step
// that changes no centre, so the labels are always those of the final centres.
#include "ops/kmeans/lloyd.h"

#include "common/slicer.h"
#include "ops/kmeans/costs.h"
#include "ops/kmeans/loops.h"
#include "ops/kmeans/means.h"

namespace jaxops::kmeans {
namespace {

// Each call rounds the rows again, and each step after the end costs its idle launches.
constexpr int kStepsPerGpuCall = 24;

// What any element of the batch needs of a step. The others repeat their last one, to no effect.
// A GPU stores a bool atomically by way of its whole word.
struct alignas(4) Needs {
  bool labels, means, costs;
};

// A step reads one Needs, sets the next, and clears the third.
constexpr int kNeeds = 3;

struct Outcome {
  double shift;  // The sum of the squared moves.
  bool has_empty_cluster, fills;
};

template <class T>
struct Fit {
  Assignment<T> assignment;
  Costs costs;
  Means<T> means, mean_of_all;
  int32_t max_iterations;
  bool fills_empty_clusters;
  Batched<const uint32_t> seeds;
  Course* courses;
  T *all_centres, *inertias;
  double *shifts, *tolerances;
  Outcome* outcomes;
  Needs* all_needs;

  static Fit Take(const Lloyd& op, Arena& scratch) {
    const int64_t batch = op.labels.batch;
    const int clusters = op.centres.dim(0);
    const auto rows = Rows<T>::Of(batch, op.x, op.weights, op.where);
    Fit fit{};
    fit.assignment =
        Assignment<T>::Take(scratch, Device::kPlatform, rows, clusters, op.labels.as<int32_t>());
    fit.costs = Costs::Take(scratch, batch, rows.points.count);
    Arena earlier = scratch;
    fit.mean_of_all = Means<T>::Take(earlier, Device::kPlatform, rows, 1);
    fit.means = Means<T>::Take(scratch, Device::kPlatform, rows, clusters);
    scratch.take<char>(Max<int64_t>(earlier.used() - scratch.used(), 0));
    fit.max_iterations = op.max_iterations, fit.fills_empty_clusters = op.fills_empty_clusters;
    fit.seeds = op.seed.batched<const uint32_t>();
    fit.courses = reinterpret_cast<Course*>(op.course.as<int32_t>());
    fit.all_centres = op.centres.as<T>(), fit.inertias = op.inertia.as<T>();
    fit.shifts = scratch.take<double>(batch * clusters);
    fit.tolerances = scratch.take<double>(batch);
    fit.outcomes = scratch.take<Outcome>(batch);
    fit.all_needs = scratch.take<Needs>(kNeeds);
    return fit;
  }

  JAXOPS_HD int64_t batch() const { return means.rows.batch; }
  JAXOPS_HD int64_t dims() const { return means.rows.points.dims; }
  JAXOPS_HD Needs& needs(int64_t step) const { return all_needs[step % kNeeds]; }
  Points<T> centres() const { return {all_centres, means.clusters, dims(), means.clusters}; }

  JAXOPS_HD bool moves(int64_t element) const {
    const Course& course = courses[element];
    return !course.has_ended && !course.has_settled && course.iterations < max_iterations;
  }

  JAXOPS_HD void Request(int64_t element, int64_t step) const {
    if (!courses[element].has_ended) AtomicStore(needs(step).labels, true);
    if (moves(element)) AtomicStore(needs(step).means, true);
  }
};

// The mean variance of the columns follows from the inertia of a single cluster.
template <class T>
void ScaleTolerance(const Device& device, const Fit<T> fit, double tolerance) {
  const Assignment<T> assignment = fit.assignment;
  const Means<T> all = fit.mean_of_all;
  ForEachItem(device, {}, fit.batch(), all.rows.points.count,
              [=] JAXOPS_ON_DEVICE(int64_t element, int64_t row) {
                assignment.label(element, row) =
                    assignment.takes_part(element, row) ? 0 : kExcluded;
              });
  Clear(device, all.values, fit.batch() * fit.dims() * sizeof(T));
  ListMembers(device, {}, all, assignment.screen.labels);
  ComputeMeans(device, {}, all);
  ComputeCosts(device, {}, fit.costs, assignment, Points<T>{all.values, 1, fit.dims(), 1});
  ForEach(device, fit.batch(), [=] JAXOPS_ON_DEVICE(int64_t element) {
    if (all.is_empty(element, 0)) return;
    fit.tolerances[element] =
        tolerance * fit.costs.total(element) / all.weights[element] / fit.dims();
  });
}

template <class T>
void MoveCentres(const Device& device, const Fit<T> fit, int64_t step) {
  const Condition runs{&fit.needs(step).labels};
  const Means<T> means = fit.means;
  ForEachItemInGroups(device, runs, fit.batch(), means.clusters,
                      [=] JAXOPS_ON_DEVICE(int64_t element, int64_t cluster) {
                        const int64_t index = element * means.clusters + cluster, dims = fit.dims();
                        double shift = 0;
                        if (fit.moves(element) && !means.is_empty(element, cluster)) {
                          T *centre = fit.all_centres + index * dims,
                            *mean = means.values + index * dims;
                          shift = SquaredDistance(centre, mean, dims);
                          JAXOPS_UNROLL_BY(8)
                          for (int64_t j = Group{}.rank(); j < dims; j += Group::kSize)
                            centre[j] = mean[j];
                        }
                        if (Group{}.rank() == 0) fit.shifts[index] = shift;
                      });
  ForEachItemInGroups(device, runs, fit.batch(), 1, [=] JAXOPS_ON_DEVICE(int64_t element, int64_t) {
    double shift = 0;
    int empty = 0;
    JAXOPS_UNROLL_BY(16)
    for (int cluster = Group{}.rank(); cluster < means.clusters; cluster += Group::kSize) {
      shift += fit.shifts[element * means.clusters + cluster];
      empty += means.is_empty(element, cluster);
    }
    shift = Group{}.Sum(shift), empty = Group{}.Sum(empty);
    if (Group{}.rank() > 0) return;
    fit.outcomes[element] = {shift, empty > 0, false};
    if (shift == 0 || empty > 0) AtomicStore(fit.needs(step).costs, true);
  });
}

template <class T>
void Conclude(const Device& device, const Fit<T> fit, int64_t step) {
  ForEach(device, fit.batch(), [=] JAXOPS_ON_DEVICE(int64_t element) {
    if (element == 0) fit.needs(step + 2) = {};
    if (!fit.needs(step).labels) return;
    Course& course = fit.courses[element];
    Outcome& outcome = fit.outcomes[element];
    if (outcome.shift == 0) fit.inertias[element] = fit.costs.total(element);
    if (course.has_ended) return;
    outcome.fills =
        fit.fills_empty_clusters && outcome.has_empty_cluster && fit.costs.can_draw(element);
    course.iterations += fit.moves(element), ++course.steps;
    course.has_settled |= !outcome.fills && outcome.shift <= fit.tolerances[element];
    course.has_ended = !outcome.fills && outcome.shift == 0;
    fit.Request(element, step + 1);
  });
}

// Once the centres have settled, one that lies on a row keeps it. So this cannot go on forever.
template <class T>
void FillEmptyClusters(const Device& device, const Fit<T> fit, int64_t step) {
  ForEachItemInGroups(
      device, {&fit.needs(step).costs}, fit.batch(), fit.means.clusters,
      [=] JAXOPS_ON_DEVICE(int64_t element, int64_t cluster) {
        if (!fit.outcomes[element].fills || !fit.means.is_empty(element, cluster)) return;
        const double draw = Uniform01(~*fit.seeds[element], fit.courses[element].steps, cluster);
        const T* row = fit.means.rows.at(element, fit.costs.Draw(element, draw));
        T* centre = fit.all_centres + (element * fit.means.clusters + cluster) * fit.dims();
        for (int64_t j = Group{}.rank(); j < fit.dims(); j += Group::kSize) centre[j] = row[j];
      });
}

template <class T>
void RunStep(const Device& device, const Fit<T>& fit, int64_t step) {
  const Needs& needs = fit.needs(step);
  Assign(device, {&needs.labels}, fit.assignment, fit.centres(), step > 0);
  ListMembers(device, {&needs.labels}, fit.means, fit.assignment.screen.labels);
  ComputeMeans(device, {&needs.means}, fit.means);
  MoveCentres(device, fit, step);
  ComputeCosts(device, {&needs.costs}, fit.costs, fit.assignment, fit.centres());
  Conclude(device, fit, step);
  FillEmptyClusters(device, fit, step);
}

template <class T>
void RunSteps(const Device& device, const Lloyd& op, const Fit<T> fit) {
  RoundRows(device, fit.assignment);
  Clear(device, fit.tolerances, fit.batch() * sizeof(double));
  if (op.tolerance > 0 && op.max_iterations > 1) ScaleTolerance(device, fit, op.tolerance);
  Clear(device, fit.all_needs, kNeeds * sizeof(Needs));
  ForEach(device, fit.batch(), [=] JAXOPS_ON_DEVICE(int64_t element) {
    AtomicStore(fit.needs(0).labels, true);
    fit.Request(element, 0);
  });
  const int64_t usual_steps = int64_t{op.max_iterations} + 1;
  const auto has_step = [&](int64_t step) {
    return Device::kPlatform == Platform::kCpu ? fit.needs(step).labels
                                               : step < Min<int64_t>(usual_steps, kStepsPerGpuCall);
  };
  for (int64_t step = 0; has_step(step); ++step) {
    RunStep(device, fit, step);
    Checkpoint(device, Min(1.0 * step / usual_steps, 1.0));
  }
  bool* const continues = op.continues.as<bool>();
  ForEach(device, fit.batch(), [=] JAXOPS_ON_DEVICE(int64_t element) {
    continues[element] = !fit.courses[element].has_ended;
  });
}

}  // namespace

int64_t Lloyd::ScratchBytes(const Device&) const {
  Arena counter;
  WithReal(x.dtype, [&]<class T>(T) { Fit<T>::Take(*this, counter); });
  return counter.used();
}

void Lloyd::Run(const Device& device, Arena scratch) const {
  // XLA drops the aliases of a call that it shards.
  if (course.data != old_course.data) Copy(device, course.data, old_course.data, course.bytes());
  if (centres.data != old_centres.data)
    Copy(device, centres.data, old_centres.data, centres.bytes());
  WithReal(x.dtype, [&]<class T>(T) { RunSteps(device, *this, Fit<T>::Take(*this, scratch)); });
}

}  // namespace jaxops::kmeans
