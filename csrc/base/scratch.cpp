#include "scratch.h"

#include <cstdint>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace gf {
namespace {

// Blocks are taken and returned in stack order, so each depth of nesting keeps its own.
thread_local std::vector<Scratch::Block> spare_blocks;
constexpr std::size_t kMaxNesting = 4;
#ifdef __SANITIZE_ADDRESS__  // an earlier call's larger block would hide an overrun
constexpr std::size_t kKeptBytes = 0;
#else
constexpr std::size_t kKeptBytes = 16 << 20;
#endif

}  // namespace

void ask_for_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef __linux__
  constexpr std::uintptr_t kPage = 2 << 20;
  const auto first = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = (first + kPage - 1) & -kPage, end = (first + bytes) & -kPage;
  if (end > begin + kPage) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Scratch::Scratch(std::size_t bytes) {
  if (spare_blocks.empty()) {
    spare_blocks.reserve(kMaxNesting);  // so that the destructor cannot fail
  } else {
    block_ = std::move(spare_blocks.back());
    spare_blocks.pop_back();
  }
  const std::size_t count = bytes / sizeof(Line) + 1;
  if (block_.count < count) {
    block_ = {};
    block_ = {std::unique_ptr<Line[]>(new Line[count]), count};
    ask_for_huge_pages(data(), bytes);
  }
}

Scratch::~Scratch() {
  if (block_.count * sizeof(Line) > kKeptBytes) block_ = {};
  if (spare_blocks.size() < kMaxNesting) spare_blocks.push_back(std::move(block_));
}

}  // namespace gf
