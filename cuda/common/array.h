// Views of the arrays that an op receives, and dispatch on their element type.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "common/portable.h"

namespace jaxops {

// The letters are NumPy's. bfloat16, which NumPy lacks, is "void" there.
enum class Kind : char { kBool = 'b', kSigned = 'i', kUnsigned = 'u', kFloat = 'f', kBFloat = 'V' };

struct DType {
  Kind kind = Kind::kBool;
  int bytes = 1;

  std::string name() const { return static_cast<char>(kind) + std::to_string(bytes); }
};

// One array for each element of the batch. A shared array has stride 0.
template <class T>
struct Batched {
  T* data = nullptr;
  int64_t stride = 0;

  JAXOPS_HD T* operator[](int64_t element) const { return data + element * stride; }
};

// Row-major, with the batch dimensions folded into one. An absent operand has no data.
struct Array {
  void* data = nullptr;
  DType dtype;
  int64_t batch = 1;
  std::vector<int64_t> shape;
  bool present = false;

  int64_t dim(size_t axis) const { return shape.at(axis); }

  int64_t size() const {
    int64_t product = 1;
    for (int64_t extent : shape) product *= extent;
    return product;
  }

  template <class T>
  T* as() const {
    if (present && dtype.bytes != sizeof(T)) {
      throw std::invalid_argument("expected elements of " + std::to_string(sizeof(T)) +
                                  " bytes, got dtype " + dtype.name());
    }
    return static_cast<T*>(data);
  }

  template <class T>
  Batched<T> batched() const {
    return {as<T>(), present && batch > 1 ? size() : 0};
  }
};

// An output of int32 or int64 indices, decided at run time to halve the instantiations.
class Indices {
 public:
  explicit Indices(const Array& array) : data_(array.data), wide_(array.dtype.bytes == 8) {}

  JAXOPS_HD void set(int64_t place, int64_t index) const {
    if (wide_) {
      static_cast<int64_t*>(data_)[place] = index;
    } else {
      static_cast<int32_t*>(data_)[place] = static_cast<int32_t>(index);
    }
  }

 private:
  void* data_;
  bool wide_;
};

// Calls `f` with a value of float or double.
template <class F>
auto WithReal(DType dtype, F f) {
  if (dtype.kind == Kind::kFloat && dtype.bytes == 4) return f(float{});
  if (dtype.kind == Kind::kFloat && dtype.bytes == 8) return f(double{});
  throw std::invalid_argument("expected float32 or float64, got dtype " + dtype.name());
}

// Calls `f` with an unsigned integer as wide as an element.
template <class F>
auto WithBits(DType dtype, F f) {
  if (dtype.bytes == 1) return f(uint8_t{});
  if (dtype.bytes == 2) return f(uint16_t{});
  if (dtype.bytes == 4) return f(uint32_t{});
  if (dtype.bytes == 8) return f(uint64_t{});
  throw std::invalid_argument("expected elements of 1, 2, 4 or 8 bytes, got dtype " + dtype.name());
}

}  // namespace jaxops
