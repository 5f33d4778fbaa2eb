// An operation on dense rows defines the processing of one vector of one entry. wide.cuh and
// narrow.cuh map it onto the lanes of a subwarp. It has:
//   Element, Vector                              the operands' type, and one load of them
//   kRegisterLimits                              for float32, with 1 and 2 vectors for each lane
//   Payload LoadPayload(Entry)                   what an entry needs beside its column, or Empty
//   Row LoadRow(row, vector_index)               operands that stay in registers, or Empty
//   Operand Gather(Row, Term, vector_index)      reads nothing unless the term is active
//   void Accumulate(State&, Term, Operand)       if it has a row_output
//   void AddDot(Sum&, Row, Term, Operand)        if it has a slot_output
#pragma once

#include <cstdint>

#include "xla_ffi/cuda/scheduler.cuh"

namespace jaxops::cuda {

struct Empty {};

template <class Payload>
struct Term {
  uint32_t column;
  Payload payload;   // A value in it is zero past the end of the segment.
  uint32_t ordinal;  // The low bits of the entry's index, counted from 1.
  bool is_active;    // The entry is stored and valid, and the vector lies within the row.
};

template <class Op>
struct StateTraits {
  using Type = Empty;
};

template <HasRowOutput Op>
struct StateTraits<Op> {
  using Type = typename decltype(Op::row_output)::State;
};

}  // namespace jaxops::cuda
