// A bottom-up merge sort. Each thread writes an equal piece of a merge, and finds where its piece
// starts in the two runs by a binary search on the merge path.
#include "ops/hdbscan/sort.h"

#include "common/driver.h"

namespace jaxops::hdbscan {
namespace {

template <class T>
void MergeRuns(const Device& device, const Edge<T>* from, Edge<T>* to, int64_t count, int64_t run) {
  const int64_t piece = Min<int64_t>(Device::kPlatform == Platform::kGpu ? 4 : 256, 2 * run);
  ForEach(device, CeilDiv(count, piece), [=] JAXOPS_HD(int64_t item) {
    const int64_t first = item * piece, begin = first & -(2 * run);
    const int64_t middle = Min(begin + run, count), end = Min(middle + run, count);
    // The next edges of the two runs are `left` and `first + middle - left`.
    int64_t left = Max(begin, first + middle - end);
    for (int64_t high = Min(first, middle); left < high;) {
      const int64_t guess = (left + high) / 2;
      from[first + middle - guess - 1] < from[guess] ? high = guess : left = guess + 1;
    }
    int64_t right = first + middle - left;
    for (int64_t i = first; i < Min(first + piece, end); ++i) {
      const bool takes_right = left == middle || (right < end && from[right] < from[left]);
      to[i] = from[left + (right - left) * takes_right];
      right += takes_right, left += !takes_right;
    }
  });
}

}  // namespace

template <class T>
Edge<T>* SortEdges(const Device& device, Edge<T>* edges, Edge<T>* spare, int64_t count) {
  for (int64_t run = 1; run < count; run *= 2, std::swap(edges, spare)) {
    MergeRuns(device, edges, spare, count, run);
  }
  return edges;
}

template Edge<float>* SortEdges(const Device&, Edge<float>*, Edge<float>*, int64_t);
template Edge<double>* SortEdges(const Device&, Edge<double>*, Edge<double>*, int64_t);

}  // namespace jaxops::hdbscan
