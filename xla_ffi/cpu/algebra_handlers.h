// The handlers of the operations in algebra.h.
#pragma once

#include "xla_ffi/cpu/context.h"

namespace jaxops::cpu {

void RunGatherSlots(const Context& context, Buffer values, Buffer slots, Result out);

void RunSumSlots(const Context& context, Buffer a_values, Buffer a_slots, Buffer b_values,
                 Buffer b_slots, Result out);

void RunMerge(const Context& context, Buffer a_indptr, Buffer a_indices, Buffer a_value_indices,
              Buffer b_indptr, Buffer b_indices, Buffer b_value_indices, Result indptr,
              Result indices, Result a_inverse, Result b_inverse);

void RunSelectRows(const Context& context, Buffer a_indptr, Buffer a_indices,
                   Buffer a_value_indices, Buffer rows, Result indptr, Result indices,
                   Result source_slots);

void RunSpgemmPattern(const Context& context, Buffer a_indptr, Buffer a_indices, Buffer b_indptr,
                      Buffer b_indices, Result indptr, Result indices);

void RunSpgemmValues(const Context& context, Buffer a_indptr, Buffer a_indices, Buffer b_indptr,
                     Buffer b_indices, Buffer c_indptr, Buffer c_indices, Buffer b_values,
                     Buffer other_values, Result out);

}  // namespace jaxops::cpu
