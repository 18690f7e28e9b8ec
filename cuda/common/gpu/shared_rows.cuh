// Swizzled tiles in shared memory, laid out for ldmatrix and filled from rows of any length and
// alignment. NVRTC can compile this header.
#pragma once

#include "common/gpu/mma.cuh"

namespace jaxops {

// The number of adjacent lanes that fetch one row together.
inline constexpr int kFetchLanes = 8;

// An XOR swizzle: 16-byte unit i of row r is stored at i ^ (r % 8), so the same unit of eight
// consecutive rows falls in different banks. Padding would avoid bank conflicts too, but copies to
// rows that are not 128-byte aligned lose 6% of the memory bandwidth.
__device__ inline int Swizzle(unsigned row, int byte) { return byte ^ row % 8 * 16; }

template <class T>
__device__ __noinline__ void FetchElements(char* to, int row, int width, const char* from,
                                           FloatType type, int count) {
  const auto read = [&]<class Stored>(const Stored* elements) {
#pragma unroll 4
    for (int i = Lane() % kFetchLanes; i < width; i += kFetchLanes) {
      T& target = *reinterpret_cast<T*>(to + Swizzle(row, i * sizeof(T)));
      if constexpr (kIsSame<T, Stored>) {
        target = i < count ? elements[i] : T{};
      } else {
        target = i < count ? Widen(elements[i]) : 0;
      }
    }
  };
  if constexpr (kIsSame<T, float>) {
    WithElements(type, from, read);
  } else {
    read(reinterpret_cast<const T*>(from));
  }
}

// A swizzled tile with rows of kDims elements. Shorter rows are padded with zeros.
template <class T, int kDims>
struct Rows {
  static constexpr int kBytes = kDims * sizeof(T), kLine = 128;

  char* memory;  // Aligned to kLine.

  // A lane's swizzled address within the first 32 bytes of a row.
  struct LaneAddress {
    uint32_t address;

    // The address `rows` rows and `dims` elements further on: multiples of 8 rows and of 32 bytes.
    __device__ uint32_t operator()(int rows, unsigned dims) const {
      const unsigned bytes = dims * sizeof(T);
      return (address ^ bytes % kLine) + rows * kBytes + bytes / kLine * kLine;
    }
  };

  // `row` is a multiple of 8.
  __device__ Rows From(int row) const { return {memory + row * kBytes}; }

  __device__ LaneAddress At(int row, int byte) const {
    return {SharedAddress(memory) + row * kBytes + Swizzle(row, byte)};
  }

  // Starts an asynchronous copy of `count` elements into a row, and pads it with zeros.
  template <bool kReadOnce = false>
  __device__ void Copy(int row, const char* from, int count) const {
    CopyLanePart<kReadOnce>(row, from + LaneByte(), count);
  }

  // Where this lane's part of a row begins.
  __device__ static int LaneByte() { return Lane() % kFetchLanes * 16; }

  // Like Copy, but `from` includes LaneByte(). The row is `octets` times 8 further on, which must
  // be a constant.
  template <bool kReadOnce>
  __device__ void CopyLanePart(int row, const char* from, int count, int octets = 0) const {
    const int first = LaneByte(), bytes = count * sizeof(T) - first;
    uint32_t to = At(row, first).address;
    if constexpr (kReadOnce && kUsesCacheHints) {
      // With the swizzle applied last, ptxas finds no uniform term to move into the instruction.
      asm("xor.b32 %0, %1, %2;"
          : "=r"(to)
          : "r"(SharedAddress(memory) + row * kBytes + first), "r"(Swizzle(row, 0)));
    }
#pragma unroll
    for (int offset = 0; offset < kBytes; offset += kLine) {
      CopyAsyncOrZero<kReadOnce>(to + 8 * octets * kBytes + offset, from + offset, offset < bytes);
    }
  }

  // Like Copy, but synchronous, and for any alignment and source type.
  __device__ void Convert(int row, const char* from, int count, FloatType type) const {
    FetchElements<T>(memory + row * kBytes, row, kDims, from, type, count);
  }
};

}  // namespace jaxops
