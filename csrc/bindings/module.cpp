// graphormer_fast._C. graphormer_fast/_C.pyi documents its functions.
#include "../isa.h"
#include "common.h"

PYBIND11_MODULE(_C, module) {
  module.def("supported_isas", gf::supported_isas);
  module.def("select_isa", gf::select_isa);
  module.def("active_isa", [] { return gf::active_isa().name; });
  module.def("team_size", [](int threads) { return gf::Team(threads).size(); });
  module.def("has_used_threads", gf::has_used_threads);
  gf::bindings::bind_graphs(module);
  gf::bindings::bind_kernels(module);
  gf::bindings::bind_linear(module);
  gf::bindings::bind_reading(module);
}
