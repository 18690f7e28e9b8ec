// The steps of Boruvka's algorithm that do not depend on how rows search.
#pragma once

#include "common/device.h"
#include "ops/hdbscan/forest.h"

namespace jaxops::hdbscan {

template <class T>
struct Boruvka {
  Forest<T> forest;
  // (rows, k): each row's nearest rows, itself among them, as knn returns them.
  int32_t k;
  T* distances;
  int32_t* neighbors;
  int32_t* parents;  // Of the roots, within a round.
  Edge<T>* edges;    // The exit by which each row ceased to be a root.
  int32_t* merges;

  static Boruvka Take(Arena& scratch, int32_t rows, int32_t k, int64_t list_rows) {
    return {Forest<T>::Take(scratch, rows), k,
            scratch.take<T>(list_rows * k), scratch.take<int32_t>(list_rows * k),
            scratch.take<int32_t>(rows),    scratch.take<Edge<T>>(rows),
            scratch.take<int32_t>(1)};
  }

  // Makes each row a component, once the lists and the cores are known. With `has_copies`, two rows
  // at distance 0 are equally far from all others.
  void Begin(const Cpu&, bool has_copies) const;
  void Begin(const Gpu&, bool has_copies) const;

  // Replaces the candidates that no longer leave their component, and sets the limits.
  void ReadLists(const Cpu&) const;
  void ReadLists(const Gpu&) const;

  // Joins the components along their exits, and returns how many edges the forest gained.
  int32_t Merge(const Cpu&) const;
  int32_t Merge(const Gpu&) const;
};

}  // namespace jaxops::hdbscan
