// Relaxed integer atomics for the CPU and the GPU. There are no floating-point atomics, because
// their sums depend on the order of arrival and every op must be deterministic.
#pragma once

#include <atomic>

#include "common/portable.h"

#ifdef __CUDACC__
#include <cuda/atomic>
#endif

namespace jaxops {

#ifdef __CUDA_ARCH__
template <class T>
using AtomicRef = cuda::atomic_ref<T, cuda::thread_scope_device>;
inline constexpr auto kRelaxed = cuda::memory_order_relaxed;
#else
template <class T>
using AtomicRef = std::atomic_ref<T>;
inline constexpr auto kRelaxed = std::memory_order_relaxed;
#endif

template <class T>
JAXOPS_HD T AtomicLoad(T& target) {
  return AtomicRef<T>(target).load(kRelaxed);
}

template <class T>
JAXOPS_HD void AtomicStore(T& target, T value) {
  AtomicRef<T>(target).store(value, kRelaxed);
}

// Returns the value before the addition.
template <class T>
JAXOPS_HD T AtomicAdd(T& target, std::type_identity_t<T> value) {
  return AtomicRef<T>(target).fetch_add(value, kRelaxed);
}

// Stores `value` if `target` equals `expected`, and returns whether it did.
template <class T>
JAXOPS_HD bool AtomicReplace(T& target, T expected, T value) {
  return AtomicRef<T>(target).compare_exchange_strong(expected, value, kRelaxed);
}

// Raises `target` to at least `value`, and returns what it held before.
template <class T>
JAXOPS_HD T AtomicMax(T& target, std::type_identity_t<T> value) {
  T before = AtomicLoad(target);
#ifdef __CUDA_ARCH__
  if (before < value) before = AtomicRef<T>(target).fetch_max(value, kRelaxed);
#else
  while (before < value && !AtomicRef<T>(target).compare_exchange_weak(before, value, kRelaxed)) {
  }
#endif
  return before;
}

}  // namespace jaxops
