// Converts Python strings to enums.
#pragma once

#include <algorithm>

#include "../layer/packed.h"
#include "common.h"

namespace gf::bindings {

// `names` are in the order of the enum's values.
template <class Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), "'", name, "' is unknown here");
  return static_cast<Enum>(found - names.begin());
}

inline Format format_named(const std::string& name) {
  return named<Format>(name, {"fp32", "bf16", "int16", "int8", "small_int8"});
}

}  // namespace gf::bindings
