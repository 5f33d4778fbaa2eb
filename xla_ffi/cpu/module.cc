#include "xla_ffi/common/module.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "xla_ffi/collective/handlers.h"
#include "xla_ffi/collective/plan.h"
#include "xla_ffi/common/problem.h"
#include "xla_ffi/cpu/handlers.h"
#include "xla_ffi/cpu/host_arrays.h"
#include "xla_ffi/cpu/runtime/isa.h"

namespace {

void DefineCollectives(nanobind::module_& module) {
  using namespace jaxops::collective;

  module.def("automatic_offsets", ComputeSubdivOffsets);
  module.def("rings", BuildRings);
  module.def("hierarchical_trees", [](const IntVector& devices_per_task, int64_t source) {
    const Trees trees = BuildHierarchicalTrees(devices_per_task, source);
    return std::pair(trees.members, trees.roots);
  });
  module.def("peers_of_members", [](const IntVector& members, int64_t root) {
    std::vector<IntVector> table;
    for (const int64_t rank : members) {
      const auto [position, from, to] = GetPeers(members, root, rank);
      table.push_back({position, from, to[0], to[1], to[2], to[3]});
    }
    return table;
  });
}

}  // namespace

NB_MODULE(_jaxops_cpu, module) {
  using namespace jaxops::cpu;

  jaxops::HandlerTable handlers = GetHandlers();
  handlers.merge(jaxops::collective::GetHandlers());
  jaxops::DefineBackend(module, handlers);
  DefineCollectives(module);
  DefineHostFunctions(module);
  module.def("supported_isas", GetSupportedIsas);
  module.def("active_isa", GetActiveIsa);
  module.def("select_isa", SelectIsa);
  module.attr("MAX_DIMENSION") = jaxops::kMaxDimension;
}
