// Tells ThreadSanitizer of the order that XLA keeps, which it cannot see in a library that was
// built without it. Other builds compile this to nothing.
#pragma once

#include <functional>
#include <utility>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace jaxops {

// What precedes a Release happens before what follows a later Acquire of the same token.
#ifdef __SANITIZE_THREAD__
inline void Release(void* token) { __tsan_release(token); }
inline void Acquire(void* token) { __tsan_acquire(token); }
#else
inline void Release(void*) {}
inline void Acquire(void*) {}
#endif

// XLA hands a buffer to a call only after the calls that had it before have ended.
class AfterEndedCalls {
 public:
  AfterEndedCalls() { Acquire(&token_); }
  ~AfterEndedCalls() { Release(&token_); }

 private:
  static inline char token_;
};

// A task starts after it was moved into XLA's pool.
class Task {
 public:
  explicit Task(std::function<void()> body) : body_(std::move(body)) {}
  Task(Task&& other) : body_(std::move(other.body_)) { Release(&token_); }

  void operator()() {
    Acquire(&token_);
    body_();
  }

 private:
  static inline char token_;
  std::function<void()> body_;
};

}  // namespace jaxops
