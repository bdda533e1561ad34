// The instruction sets, and the choice among them at run time.
#pragma once

#include <string>
#include <vector>

#include "../base/parallel.h"

namespace gf {

struct Isa {
  const char* name;
  int lanes;  // floats per vector
};

// The instruction sets that this processor supports, widest first.
std::vector<std::string> supported_isas();

// Forces one of them; the empty name restores the automatic choice.
void select_isa(const std::string& name);

const Isa& active_isa();

// The instruction set for rows of this many 4-byte values: a narrower one if they leave lanes idle.
const Isa& isa_for(Index lanes);

// A folder's kernels for vectors of so many lanes. That folder's isa_*.cpp files define them.
template <class Kernels, int kLanes>
const Kernels& compiled();

template <class Kernels>
const Kernels& kernels_for([[maybe_unused]] const Isa& isa) {
#if defined(__x86_64__)
  if (isa.lanes == 16) return compiled<Kernels, 16>();
  if (isa.lanes == 8) return compiled<Kernels, 8>();
#endif
  return compiled<Kernels, 4>();
}

}  // namespace gf
