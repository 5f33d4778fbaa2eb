// Builds compressed indices from NumPy arrays, with no XLA program to compile for their size.
#pragma once

#include <nanobind/nanobind.h>

namespace jaxops::cpu {

// Defines `compress` and `transpose`, which fill the arrays `out` and return whether every index
// was valid, and `count_product_entries`.
void DefineHostFunctions(nanobind::module_& module);

}  // namespace jaxops::cpu
