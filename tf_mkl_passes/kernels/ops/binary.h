// Binary ops on operands of either layout.
#pragma once

#include "ops/operand.h"

namespace mkl {

// Brings the inputs of a binary op to layouts that it can work on. Doing so again changes nothing.
void Reconcile(Operand& x, Operand& y);

// Applies the op with NumPy's broadcasting.
Operand Combine(const Context&, BinaryKind kind, Operand x, Operand y);

}  // namespace mkl
