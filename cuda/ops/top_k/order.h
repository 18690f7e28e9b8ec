// Maps numbers to unsigned keys that compare as jnp.sort orders them.
#pragma once

#include "common/array.h"

namespace jaxops {

template <class Bits>
using KeyFor = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;

// Both zeros share a key, and every NaN has the greatest.
template <class Key>
JAXOPS_HD Key FloatKey(Key bits, Key sign, Key infinity) {
  const Key magnitude = bits & (sign - 1);
  const Key key = bits & sign ? sign - magnitude : sign + magnitude;
  return magnitude > infinity ? kLargest<Key> : key;
}

template <class T>
JAXOPS_HD KeyFor<T> RealKey(T value) {
  using Key = KeyFor<T>;
  return FloatKey(BitCast<Key>(value), Key{1} << (8 * sizeof(T) - 1), BitCast<Key>(kInfinity<T>));
}

// Keys for any dtype of one width, so that a kernel serves them all. The best key is the smallest.
template <class Bits>
class Order {
 public:
  using Key = KeyFor<Bits>;

  Order(DType dtype, bool largest)
      : infinity_(InfinityBits(dtype)),
        flip_((largest ? kLargest<Key> : 0) ^ (dtype.kind == Kind::kSigned ? kSign : 0)) {}

  JAXOPS_HD Key operator()(Bits bits) const {
    return (infinity_ ? FloatKey<Key>(bits, kSign, infinity_) : bits) ^ flip_;
  }

 private:
  static constexpr Key kSign = Key{1} << (8 * sizeof(Bits) - 1);

  static Key InfinityBits(DType dtype) {
    if (dtype.kind == Kind::kBFloat) return 0x7f80;
    if (dtype.kind != Kind::kFloat) return 0;
    return sizeof(Bits) == 2 ? 0x7c00 : sizeof(Bits) == 4 ? 0x7f800000 : Key(0x7ffull << 52);
  }

  Key infinity_;  // Zero for integers.
  Key flip_;
};

}  // namespace jaxops
