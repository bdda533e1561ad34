#include "isa.h"

#include <atomic>
#include <memory>

#include "errors.h"

namespace gf {
namespace {

const std::vector<const Isa*>& supported() {
  static const std::vector<const Isa*> isas = [] {
    std::vector<const Isa*> found;
#if defined(__x86_64__)
#ifdef GF_PORTABLE_AVX512
    found.push_back(&kAvx512);
#else
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(&kAvx512);
    }
#endif
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&kAvx2);
#endif
    found.push_back(&kBaseline);
    return found;
  }();
  return isas;
}

std::atomic<const Isa*> forced{nullptr};

// Blocks are taken and returned in stack order, so each depth of nesting keeps its own.
thread_local std::vector<Scratch::Block> spare_blocks;
constexpr std::size_t kKeptBytes = 16 << 20, kMostNesting = 2;

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa* isa : supported()) names.emplace_back(isa->name);
  return names;
}

void select_isa(const std::string& name) {
  const Isa* choice = nullptr;
  std::string names;
  for (const Isa* isa : supported()) {
    if (name == isa->name) choice = isa;
    names += std::string(" ") + isa->name;
  }
  require(choice || name.empty(), "instruction set '", name, "' is not one of:", names);
  forced = choice;
}

const Isa& active_isa() {
  const Isa* choice = forced;
  return choice ? *choice : *supported().front();
}

const Isa& isa_for(Index lanes) {
  const Isa& widest = active_isa();
  if (forced || widest.lanes <= 8) return widest;
  const Isa& next = *supported()[1];
  return ceil_div(lanes, next.lanes) == ceil_div(lanes, widest.lanes) ? next : widest;
}

Scratch::Scratch(std::size_t bytes) {
  if (spare_blocks.empty()) {
    spare_blocks.reserve(kMostNesting);  // so that the destructor cannot fail
  } else {
    block_ = std::move(spare_blocks.back());
    spare_blocks.pop_back();
  }
  const std::size_t count = bytes / sizeof(Line) + 1;
  if (block_.count < count) {
    block_ = {};
    block_ = {std::unique_ptr<Line[]>(new Line[count]), count};
  }
}

Scratch::~Scratch() {
  if (block_.count * sizeof(Line) > kKeptBytes) block_ = {};
  if (spare_blocks.size() < kMostNesting) spare_blocks.push_back(std::move(block_));
}

}  // namespace gf
