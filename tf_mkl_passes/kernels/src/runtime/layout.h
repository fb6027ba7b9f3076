// Tensors that may be in oneDNN's channel-blocked layout, and their metadata.
#pragma once

#include "runtime/onednn.h"
#include "runtime/op.h"

namespace mkl {

// A tensor of logical shape `dims`. Plain (block 0) is TensorFlow's own order, NHWC for images.
// Blocked is oneDNN's nChw8c or nChw16c: stored as [N, ceil(C / block), H, W, block], with zeros
// in the channels past C.
struct Operand {
  Tensor tensor;
  Dims dims;
  int block = 0;

  static Operand Plain(Tensor tensor);
  static Operand Allocate(const Dims& dims, int block);

  float* data() const { return tensor.data(); }
  int rank() const { return dims.size(); }

  // This tensor in another layout; itself if it is in that one already.
  Operand In(int other_block) const;
  // Restores the zeros past the last channel after a kernel wrote there.
  void ClearPadding() const;
};

// oneDNN's description of an image tensor of NHWC shape `dims`.
Desc Describe(const Dims& dims, int block);

// Data input `index` of a layout-dependent op, checked against its metadata.
Operand Read(const Call& call, int index);
void Write(const Call& call, int index, const Operand& operand);

}  // namespace mkl
