// A thread's working memory, aligned for any vector. Small blocks are kept between calls.
#pragma once

#include <cstddef>
#include <memory>

namespace gf {

// Asks for huge pages for a large array that is allocated anew in every step. Its page faults would
// otherwise take a tenth of the step.
void ask_for_huge_pages(const void* data, std::size_t bytes);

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

}  // namespace gf
