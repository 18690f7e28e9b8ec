// Offers of neighbours to lists that another thread may own.
//
// An offer goes to a bucket of the receiver's inbox, which a hash chooses and which keeps the
// nearest offer. So the result does not depend on timing, at the price of a few lost offers.
#pragma once

#include "common/atomics.h"
#include "ops/knn/approximate/lists.h"

namespace jaxops::knn::approximate {

struct Offers {
  Lists lists;
  float* limits;  // A copy of the limit of each inbox's list, which stays fixed for a step.
  int buckets;
  uint64_t* inboxes;  // (rows, buckets). Inverted, so that an empty bucket is 0.
  uint32_t salt;      // Differs between steps, so that the same offers do not collide again.

  JAXOPS_HD int Bucket(uint32_t row, int count) const {
    return uint64_t{Scramble(row + salt)} * count >> 32;
  }

  JAXOPS_HD void Post(int64_t inbox, Entry entry) const {
    const uint64_t key =
        uint64_t{BitCast<uint32_t>(entry.distance > 0 ? entry.distance : 0.f)} << 32 | entry.row;
    AtomicMax(inboxes[inbox * buckets + Bucket(entry.row, buckets)], ~key);
  }

  // Empties the inbox into the receiver's list.
  JAXOPS_HD void Accept(int64_t inbox, int64_t receiver, bool may_repeat) const {
    for (uint64_t *bucket = inboxes + inbox * buckets, *end = bucket + buckets; bucket < end;
         ++bucket) {
      if (*bucket == 0) continue;
      const uint64_t key = ~*bucket;
      const Entry entry{BitCast<float>(static_cast<uint32_t>(key >> 32)),
                        static_cast<int32_t>(key)};
      *bucket = 0;
      if (entry.distance < lists.limit(receiver) &&
          !(may_repeat && lists.Contains(receiver, entry.row)))
        lists.Insert(receiver, entry);
    }
  }
};

}  // namespace jaxops::knn::approximate
