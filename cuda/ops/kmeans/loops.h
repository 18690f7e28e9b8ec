// Parallel loops over the items of each element of a batch, for the drivers.
#pragma once

#include "ops/kmeans/rows.h"

namespace jaxops::kmeans {

template <class Body>
struct InBatch {
  Divider items;
  Body body;

  JAXOPS_ON_DEVICE void operator()(int64_t i) const {
    const auto [element, item] = items.Divide(i);
    body(element, item);
  }
};

template <class Body>
struct InGroup {
  InBatch<Body> body;

  JAXOPS_ON_DEVICE void operator()(int64_t i) const { body(i / Group::kSize); }
};

// Calls body(element, item).
template <class Body>
void ForEachItem(const Device& device, Condition condition, int64_t batch, int64_t items,
                 Body body) {
  ForEachIf(device, condition, batch * items, InBatch<Body>{Divider(items), body});
}

// The same, in every thread of a Group.
template <class Body>
void ForEachItemInGroups(const Device& device, Condition condition, int64_t batch, int64_t items,
                         Body body) {
  ForEachIf(device, condition, batch * items * Group::kSize, InGroup<Body>{{Divider(items), body}});
}

}  // namespace jaxops::kmeans
