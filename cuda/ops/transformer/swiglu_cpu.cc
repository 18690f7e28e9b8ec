// SwiGLU and its gradients on the CPU, in one pass each.
#include "common/exponentials.h"
#include "common/simd.h"
#include "common/threads.h"
#include "ops/transformer/rows_cpu.h"
#include "ops/transformer/swiglu.h"

namespace jaxops {
namespace {

using namespace transformer;

constexpr int64_t kGrain = GrainFor(2);

// The numbers [begin, end) of an operand. A shared one is repeated, so that one loop serves both.
template <class T>
class Piece {
 public:
  Piece(const Array& array, int64_t begin, int64_t end)
      : repeats_(array.stride() ? 0 : end - begin, *array.as<const T>()),
        data_(array.stride() ? array.as<const T>() + begin : repeats_.data()) {}

  WideOf<T> operator[](int64_t i) const { return data_[i]; }

 private:
  std::vector<T> repeats_;
  const T* data_;
};

template <class Wide>
struct Sigmoid {
  Wide value, slope;
};

// Nothing overflows, and neither tail is lost to cancellation.
template <class Wide>
Sigmoid<Wide> SigmoidOf(Wide x) {
  const Wide odds = ExpOfNegative(-std::abs(x)), larger = 1 / (1 + odds), smaller = odds * larger;
  return {x < 0 ? smaller : larger, smaller * larger};
}

template <class T>
void Activate(const Swiglu& op, int64_t begin, int64_t end) {
  const Piece<T> gate(op.gate, begin, end), up(op.up, begin, end);
  T* out = op.out.as<T>() + begin;
#pragma omp simd
  for (int64_t i = 0; i < end - begin; ++i) out[i] = T(gate[i] * SigmoidOf(gate[i]).value * up[i]);
}

template <class T>
void PullBack(const SwigluBackward& op, int64_t begin, int64_t end) {
  const Piece<T> gates(op.gate, begin, end), ups(op.up, begin, end), d_outs(op.d_out, begin, end);
  T *d_gate = op.d_gate.as<T>() + begin, *d_up = op.d_up.as<T>() + begin;
#pragma omp simd
  for (int64_t i = 0; i < end - begin; ++i) {
    const WideOf<T> gate = gates[i], d_out = d_outs[i], d_silu = d_out * ups[i];
    const auto [sigmoid, slope] = SigmoidOf(gate);
    d_gate[i] = T(d_silu * sigmoid + d_silu * (gate * slope));
    d_up[i] = T(gate * sigmoid * d_out);
  }
}

}  // namespace

void Swiglu::Run(const Cpu& cpu, Arena) const {
  ParallelFor(cpu, out.total(), kGrain, [&](int64_t begin, int64_t end) {
    WithTypeOf(out, [&]<class T>(T) { WithSimd([&](auto) { Activate<T>(*this, begin, end); }); });
  });
}

void SwigluBackward::Run(const Cpu& cpu, Arena) const {
  ParallelFor(cpu, d_gate.total(), kGrain, [&](int64_t begin, int64_t end) {
    WithTypeOf(gate, [&]<class T>(T) { WithSimd([&](auto) { PullBack<T>(*this, begin, end); }); });
  });
}

}  // namespace jaxops
