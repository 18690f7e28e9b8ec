// A local join, as in NN-descent: each row introduces its neighbours to each other, since a
// neighbour's neighbour is likely to be a neighbour. That finds the pairs that a boundary between
// leaves has kept apart.
#pragma once

#include "ops/knn/approximate/offers.h"
#include "ops/knn/approximate/rows.h"

namespace jaxops::knn::approximate {

// A row's neighbourhood is a sample of the rows that it lists (forward), and of those that list it
// (reverse). Its fixed size bounds the work of a hub.
inline constexpr int kNeighborhood = 48;

// The lists do not change during a join. Each row has the inbox of its own index.
struct Neighborhoods : Offers {
  uint32_t* reverse;  // (rows, reverse_slots()): row + 1 under a random mask, or 0.

  JAXOPS_HD int forward_slots() const { return Min(lists.length, kNeighborhood / 2); }
  JAXOPS_HD int reverse_slots() const { return kNeighborhood - forward_slots(); }

  JAXOPS_HD Entry forward(int64_t row, int slot) const {
    return lists[row][(slot * lists.length + salt % lists.length) / forward_slots()];
  }

  // A row of the neighbourhood, or -1.
  JAXOPS_HD int32_t neighbor(int64_t row, int slot) const {
    if (slot < forward_slots()) return forward(row, slot).row;
    const uint32_t masked = reverse[row * reverse_slots() + slot - forward_slots()];
    return masked == 0 ? -1 : static_cast<int32_t>((masked - 1) ^ Mask(row));
  }

  JAXOPS_HD void AddReverse(int64_t row, int32_t source) const {
    AtomicMax(reverse[row * reverse_slots() + Bucket(source, reverse_slots())],
              (source ^ Mask(row)) + 1);
  }

  // The entry must be below the receiver's limit. Returns whether it is new to the receiver.
  // The caller has checked the list's entries before `first`.
  JAXOPS_HD bool Offer(int64_t receiver, Entry entry, int first = 0) const {
    const bool is_new = entry.row != receiver && !lists.Contains(receiver, entry.row, first);
    if (is_new) Post(receiver, entry);
    return is_new;
  }

 private:
  JAXOPS_HD uint32_t Mask(uint32_t row) const { return Scramble(row ^ salt) >> 2; }
};

template <class T>
struct Join {
  FloatRows<T> rows;
  Neighborhoods offers;
  const int32_t*
      joiners;  // In the order of the leaves, so that caches hold their neighbours. Or -1.
  Condition condition;
};

// Offers each pair of each neighbourhood to those of its two rows whose limit it beats. The rows
// are taken relative to the joiner before they are rounded.
template <class T>
void OfferPairs(const Cpu&, const Join<T>& join);
template <class T>
void OfferPairs(const Gpu&, const Join<T>& join);

}  // namespace jaxops::knn::approximate
