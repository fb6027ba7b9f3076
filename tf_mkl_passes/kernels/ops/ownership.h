// Who, besides TensorFlow, can write to a tensor's memory.
#pragma once

#include "ops/tensor.h"

namespace mkl {

// Whether the values can change while a reference is held.
//
// TensorFlow copies a shared buffer before it writes. But it also wraps memory that it was handed
// (a session's feed, DLPack, a result of numpy_function), whose owner may write at any time. Its
// own memory counts as borrowed once it has been exported, and so does every tensor of a
// TensorFlow whose layout is not known.
bool IsBorrowed(const Tensor& tensor);

// Records that another library got the tensor's memory by DLPack, and may write to it.
void MarkExported(const Tensor& tensor);

// How many exports there have been. After another, what was kept must be examined again.
int64_t ExportCount();

// Whether nothing refers to the buffer but the caller, who has this many copies of the tensor.
// False if that cannot be known.
bool IsLastReference(const Tensor& tensor, long own_copies = 1);

}  // namespace mkl
