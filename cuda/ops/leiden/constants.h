// The constants that the kernels share with the reference.
#pragma once

namespace jaxops::leiden {

// All weights together are at most about 2^kTotalBits, which leaves room for a few such terms.
inline constexpr int kTotalBits = 60;

// Local moving hands over to the next level after this many visits.
inline constexpr int kVisitsPerVertex = 3, kSpareVisits = 1024;

// Refinement gives the vertices their turns in 2^kTurnBits groups.
inline constexpr int kTurnBits = 3;

// Unless their number is given, iterations end when one raises modularity by at most
// 2^-kToleranceBits.
inline constexpr int kToleranceBits = 10;

}  // namespace jaxops::leiden
