// Labels each row with its nearest centre, exactly. The rows are rounded to 16 bits once, and each
// assignment multiplies them by the rounded centres. That settles most rows. The others are
// compared in float64 with the centres that the products could not rule out.
#pragma once

#include "ops/kmeans/distance_bounds.h"
#include "ops/kmeans/margins.h"
#include "ops/kmeans/rows.h"
#include "ops/knn/filter/centring.h"

namespace jaxops::kmeans {

using knn::kTileRows;

// Rows or centres in 16 bits, padded to whole tiles in each element of the batch. A GPU has float16
// in the layout of knn::Format. A CPU has int16: the rows one after another, and the centres in
// panels, which have a pair of dimensions of each of their centres side by side.
struct Rounded {
  static constexpr int kPanel = 32;

  int64_t positions, depth;
  uint16_t* elements;
  Lengths* lengths;
  float* units;   // On a CPU, the value of an int16 of 1.
  float* biases;  // For centres, half the squared length, or inf.

  uint16_t* in_panel(int64_t centre) const {
    return elements + centre / kPanel * kPanel * depth + centre % kPanel * 2;
  }

  JAXOPS_HD Rounded of(int64_t element) const {
    const int64_t first = element * positions;
    const auto from_first = [&](float* array) { return array ? array + first : nullptr; };
    return {positions,         depth, elements + first * depth, lengths + first, from_first(units),
            from_first(biases)};
  }
};

// The job of rounding the rows or the centres.
template <class T>
struct Rounding {
  Rows<T> rows;
  knn::Centring centring;
  ErrorModel model;
  Rounded out;
  CentreExtremes* extremes;  // Null for the rows.
  Condition condition;

  // The centring leaves more room above than knn's does, since a clipped row costs more here.
  JAXOPS_HD T scale(int64_t element) const {
    const double scale = centring.scale[element] / 16;
    return sizeof(T) == sizeof(float) ? Clamp(scale, 0x1p-126, 0x1p126) : scale;
  }

  JAXOPS_HD bool is_offered(int64_t element, int64_t position) const {
    return position < rows.points.count && rows.is_offered(element, position);
  }

  JAXOPS_HD static float Value(T raw, T origin, T scale) {
    return Clamp<T>((raw - origin) * scale, -kLimit, kLimit);
  }

  // `residual` is NaN for a row that takes no part.
  JAXOPS_HD void Record(int64_t element, int64_t position, float squares, float residual) const {
    const Rounded one = out.of(element);
    const bool takes_part = residual == residual;
    one.lengths[position] = Lengths::Of(takes_part ? squares : kNaN<float>, residual, model.gamma);
    if (!extremes) return;
    one.biases[position] = takes_part ? squares / 2 : kInfinity<float>;
    extremes[element].Add(one.lengths[position], model);
  }
};

// Some of the 32 centres of a tile whose scores one thread of a GPU sees.
struct Marks {
  int32_t tile;
  uint32_t bits;
};

// The rows that a GPU's products leave open, numbered through the batch.
struct OpenRows {
  static constexpr int kMarks = 8;

  struct Counts {
    unsigned long long marked, unmarked;
  };

  Counts* counts;
  // The list has the rows with marks from its start, and from its end those that must be compared
  // with all centres.
  int64_t capacity, *rows;
  Marks* marks;  // (capacity, kMarks)
};

// What the products need, which does not depend on the type of the rows.
struct Screen {
  int64_t batch, count;
  Rounded rows, centres;
  CentreExtremes* extremes;
  ErrorModel model;
  OpenRows open;
  DistanceBounds bounds;
  int32_t* labels;  // (batch, count)
  bool has_bounds;  // Whether they and the labels are those of the previous assignment.
  Condition condition;

  JAXOPS_HD Margins margins(int64_t element, int64_t row) const {
    return {rows.of(element).lengths[row], extremes[element], model};
  }
};

template <class T>
struct Assignment {
  Rows<T> rows;
  Screen screen;
  knn::CentringScratch centring;
  T* previous_centres;  // On a CPU.

  static Assignment Take(Arena& scratch, Platform platform, Rows<T> rows, int64_t max_centres,
                         int32_t* labels) {
    const bool is_gpu = platform == Platform::kGpu;
    const int64_t batch = rows.batch, count = rows.points.count, dims = rows.points.dims;
    const int64_t depth = RoundUp(dims, is_gpu ? knn::Format<Platform::kGpu>::kDepthStep : 2);
    const auto take = [&](int64_t unpadded, bool has_biases) -> Rounded {
      const int64_t positions = RoundUp(unpadded, kTileRows), all = batch * positions;
      return {positions,
              depth,
              scratch.take<uint16_t>(all * depth),
              scratch.take<Lengths>(all),
              is_gpu ? nullptr : scratch.take<float>(all),
              has_biases ? scratch.take<float>(all) : nullptr};
    };
    const int64_t capacity = is_gpu ? batch * count : 0;
    return {rows,
            {batch,
             count,
             take(count, false),
             take(max_centres, true),
             scratch.take<CentreExtremes>(batch),
             ErrorModel::Of(dims),
             {scratch.take<OpenRows::Counts>(1), capacity, scratch.take<int64_t>(capacity),
              scratch.take<Marks>(capacity * OpenRows::kMarks)},
             DistanceBounds::Take(scratch, is_gpu ? 0 : batch, count, dims, max_centres,
                                  Rounded::kPanel),
             labels,
             false,
             {}},
            knn::CentringScratch::Take(scratch, dims, batch),
            scratch.take<T>(is_gpu ? 0 : batch * max_centres * dims)};
  }

  // After RoundRows.
  JAXOPS_HD bool takes_part(int64_t element, int64_t row) const {
    return screen.rows.of(element).lengths[row].takes_part();
  }

  JAXOPS_HD int32_t& label(int64_t element, int64_t row) const {
    return screen.labels[element * screen.count + row];
  }
};

// This comes first, once.
template <class D, class T>
void RoundRows(const D& device, const Assignment<T>& assignment);

// Fills in the labels. A centre that is not finite gets no rows. It is faster on a CPU if these are
// the centres of the previous call, which `have_moved`, and the labels are still that call's.
template <class D, class T>
void Assign(const D& device, Condition, const Assignment<T>& assignment, Points<T> centres,
            bool have_moved = false);

// The kernels of those two.
template <class T>
void Round(const Cpu&, const Rounding<T>& rounding);
template <class T>
void Round(const Gpu&, const Rounding<T>& rounding);
template <class T>
void Label(const Cpu&, const Screen& screen, const Rows<T>& rows, Points<T> centres);
template <class T>
void Label(const Gpu&, const Screen& screen, const Rows<T>& rows, Points<T> centres);

// The first step of Label, which lists the open rows.
void ScreenCentres(const Gpu&, const Screen& screen);

}  // namespace jaxops::kmeans
