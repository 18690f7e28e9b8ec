// A few vectors that a team keeps orthonormal, as the subspace iterations of PCA and MDS need.
#pragma once

#include "ops/umap/constants.h"
#include "ops/umap/point.h"
#include "ops/umap/team.h"

namespace jaxops::umap {

// Stored as (planes, length, 4), so that one load fetches an element of four columns.
struct Basis {
  using Quad = Point<float, 4>;

  float* values;
  int64_t length;
  int columns;

  JAXOPS_HD float& at(int64_t i, int column) const {
    return values[(column / 4 * length + i) * 4 + column % 4];
  }

  JAXOPS_HD Quad quad(int64_t i, int plane) const { return Quad::Load(values, plane * length + i); }
};

// Modified Gram-Schmidt. A column that depends on the earlier ones becomes zero. `products` is
// scratch for two numbers per column.
JAXOPS_TEAM inline void Orthonormalize(Team team, Basis basis, double* products) {
  double* const squares = products + basis.columns;
  const auto store_product = [&](double& product, int a, int b) {
    const double sum = team.GroupSum(
        basis.length, [&](int64_t i) { return double{basis.at(i, a)} * basis.at(i, b); });
    if (team.leads_group()) product = sum;
  };
  team.ForEachWithGroup(basis.columns, [&](int c) { store_product(squares[c], c, c); });
  for (int c = 0; c < basis.columns; ++c) {
    team.ForEachWithGroup(basis.columns - c, [&](int i) { store_product(products[i], c, c + i); });
    const double inverse = products[0] > kMinResidual * squares[c] ? 1 / products[0] : 0;
    const double scale = std::sqrt(inverse);
    team.ForEach(basis.length, [&](int64_t i) {
      const double element = basis.at(i, c);
      for (int later = c + 1; later < basis.columns; ++later) {
        basis.at(i, later) -= element * inverse * products[later - c];
      }
      basis.at(i, c) = element * scale;
    });
  }
}

}  // namespace jaxops::umap
