// Copies heads between the operands and a CPU thread's matrices.
#pragma once

#include "common/cpu/matrix.h"
#include "common/cpu/widen.h"
#include "ops/attention/problem.h"

namespace jaxops::attention {

template <class T>
void ReadHead(const Heads& heads, int row, int token, int head, T* to, int64_t stride = 1) {
  ReadFloats(heads.type, heads.At(heads.Slot(row, token), head), heads.dims, to, stride);
}

template <class T>
void ReadQuery(const Problem& problem, int row, int token, int head, T* to, int64_t stride = 1) {
  const Heads& query = problem.query;
  ReadFloats(query.type, query.At(problem.TokenSlot(query, row, token), head), query.dims, to,
             stride);
}

template <class T>
void ReadBytes(const Heads& heads, int64_t slot, int head, T* to) {
  const Storage storage = heads.byte_type == ByteType::kInt8         ? Storage::kInt8
                          : heads.byte_type == ByteType::kFloat8E4M3 ? Storage::kFloat8E4M3
                                                                     : Storage::kFloat8E5M2;
  const char* from = heads.At(slot, head);
  const T scale = heads.scales ? heads.scales[heads.Index(slot, head)] : 1;
  if constexpr (std::is_same_v<T, float>) {
    WidenStored(storage, from, heads.dims, to, scale);
  } else {
    WithStorage(storage, [&, dims = heads.dims](auto as) {
#pragma omp simd
      for (int i = 0; i < dims; ++i) to[i] = as.Read(from, i) * scale;
    });
  }
}

// A slot of -1 reads as zeros.
template <class T>
void ReadSlot(const Heads& heads, int64_t slot, int head, T* to) {
  if (slot < 0) {
    std::fill_n(to, heads.dims, T{0});
  } else if (heads.has_bytes()) {
    ReadBytes(heads, slot, head, to);
  } else {
    ReadFloats(heads.type, heads.At(slot, head), heads.dims, to);
  }
}

// Fills a head with element(0), element(1) and so on.
void WriteSlot(const Heads& heads, int64_t slot, int head, auto element) {
  WithStoredType(heads.type, [&]<class Stored>(Stored) {
    Stored* stored = reinterpret_cast<Stored*>(heads.At(slot, head));
    for (int i = 0, dims = heads.dims; i < dims; ++i) stored[i] = Stored(element(i));
  });
}

void WriteHead(const Heads& heads, int row, int token, int head, auto element) {
  WriteSlot(heads, heads.Slot(row, token), head, element);
}

// The logit of a head's sink, or -inf if there is none.
template <class T>
T SinkOf(const Problem& problem, int row, int head) {
  T sink = -kInfinity<T>;
  if (problem.sinks.data) ReadHead(problem.sinks, problem.ElementOf(row), 0, head, &sink);
  return sink;
}

}  // namespace jaxops::attention
