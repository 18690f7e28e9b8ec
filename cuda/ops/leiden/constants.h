// The constants that the kernels share with the reference.
#pragma once

namespace jaxops::leiden {

// All weights together are at most about 2^kTotalBits, which leaves room for a few such terms.
inline constexpr int kTotalBits = 60;

// Later moves only creep along the borders of communities. They are left to the next level, which
// makes them in larger steps, and to the next iteration.
inline constexpr int kRoundsPerLevel = 64;

// Refinement gives the vertices their turns in 2^kTurnBits groups.
inline constexpr int kTurnBits = 3;

// Unless their number is given, iterations end when one raises modularity by at most
// 2^-kToleranceBits of its size.
inline constexpr int kToleranceBits = 9;

}  // namespace jaxops::leiden
