// The SIMD kernels, compiled once per instruction set and chosen at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "attention.h"
#include "linear.h"
#include "rowwise.h"

namespace gf {

constexpr std::uint8_t kNoBytePath = 255;

struct Isa {
  const char* name;
  int lanes;          // floats per vector
  int panel_vectors;  // the most columns that multiply_panel takes

  // In place, on rows of `pitch` bytes, a whole number of vectors.
  void (*floyd_warshall)(std::uint8_t* distances, std::uint8_t* parents, int nodes, int pitch);
  void (*attention_forward)(const Attention&, const AttentionTask&, Team&);
  void (*attention_backward)(const Attention&, const AttentionGradients&, const AttentionTask&,
                             Team&);
  void (*add_norm_forward)(const AddNorm&, Index begin, Index end);
  void (*add_norm_backward)(const AddNorm&, const AddNormGradients&, Index begin, Index end);
  void (*gelu)(const Gelu&, Index begin, Index end);
  void (*multiply_panel)(const Product&, Index row, Index rows, Index column, Index columns);
};

// Those that this processor runs, widest first.
std::vector<std::string> supported_isas();

// Forces one of them; the empty name restores the automatic choice.
void select_isa(const std::string& name);

const Isa& active_isa();

// For rows of this many 4-byte lanes. A narrower set wins when the wider has lanes to spare.
const Isa& isa_for(Index lanes);

// A thread's working memory, aligned for any vector. Small blocks are kept between calls.
class Scratch {
 public:
  struct alignas(64) Line {
    char bytes[64];
  };
  struct Block {
    std::unique_ptr<Line[]> lines;
    std::size_t count = 0;
  };

  explicit Scratch(std::size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  void* data() const { return block_.lines.get(); }

 private:
  Block block_;
};

extern const Isa kBaseline;
#if defined(__x86_64__)
extern const Isa kAvx2, kAvx512;
#endif

}  // namespace gf
