// This folder's SIMD kernels, compiled once per instruction set.
#pragma once

#include <cstdint>

#include "../simd/isa.h"

namespace gf {

constexpr std::uint8_t kNoBytePath = 255;

struct GraphKernels {
  // In place, on rows of `pitch` bytes, a whole number of vectors.
  void (*floyd_warshall)(std::uint8_t* distances, std::uint8_t* parents, int nodes, int pitch);
  // Each node's place when one such row is sorted by distance, and then by node.
  void (*rank_nodes)(const std::uint8_t* distances, std::uint8_t* ranks, int nodes);
};

}  // namespace gf
