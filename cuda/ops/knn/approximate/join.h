// A local join, as in NN-descent: each row introduces its neighbours to each other, since a
// neighbour's neighbour is likely to be a neighbour. That finds the pairs that a boundary between
// leaves has kept apart.
//
// The lists do not change during a join. An offer goes to a bucket of its receiver, which a hash
// chooses and which keeps the nearest offer. So the result does not depend on timing.
#pragma once

#include "common/atomics.h"
#include "ops/knn/approximate/lists.h"
#include "ops/knn/approximate/rows.h"

namespace jaxops::knn::approximate {

// A row's neighbourhood is a sample of the rows that it lists (forward), and of those that list it
// (reverse). Its fixed size bounds the work of a hub.
inline constexpr int kNeighborhood = 48;

struct Offers {
  Lists lists;
  float* limits;      // A copy of the lists' limits, which is more likely to be cached.
  uint64_t* inboxes;  // (rows, lists.length). Inverted, so that an empty bucket is 0.
  uint32_t* reverse;  // (rows, reverse_slots()): row + 1 under a random mask, or 0.
  uint32_t salt;      // Differs between joins, so that they sample differently.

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
  JAXOPS_HD bool Offer(int64_t receiver, Entry entry) const {
    if (entry.row == receiver || lists.Contains(receiver, entry.row)) return false;
    const uint64_t key =
        uint64_t{BitCast<uint32_t>(entry.distance > 0 ? entry.distance : 0.f)} << 32 | entry.row;
    AtomicMax(inboxes[receiver * lists.length + Bucket(entry.row, lists.length)], ~key);
    return true;
  }

  JAXOPS_HD void Accept(int64_t receiver) const {
    for (int bucket = 0; bucket < lists.length; ++bucket) {
      const uint64_t key = ~inboxes[receiver * lists.length + bucket];
      const Entry entry{BitCast<float>(static_cast<uint32_t>(key >> 32)),
                        static_cast<int32_t>(key)};
      if (entry.row >= 0 && entry.distance < lists.limit(receiver)) lists.Insert(receiver, entry);
    }
  }

 private:
  JAXOPS_HD uint32_t Mask(uint32_t row) const { return Scramble(row ^ salt) >> 2; }
  JAXOPS_HD int Bucket(uint32_t row, int buckets) const {
    return uint64_t{Scramble(row + salt)} * buckets >> 32;
  }
};

template <class T>
struct Join {
  FloatRows<T> rows;
  Offers offers;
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
