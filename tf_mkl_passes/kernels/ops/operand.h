// Tensors that may be in oneDNN's channel-blocked layout or narrow, and their metadata.
#pragma once

#include "compute/elementwise.h"
#include "ops/element_format.h"

namespace mkl {

// What was clipped in each image of a tensor of bytes, while a kernel wrote it.
struct ClipCounts {
  std::vector<uint64_t> counts;
  Clipping view;
};

// A tensor whose shape is the layout's stored one. A narrow one is never blocked. To TensorFlow it
// is floats too, with as many in the last axis as hold a pixel.
struct Operand : Layout {
  Tensor tensor;
  ElementFormat format = {};
  std::shared_ptr<ClipCounts> clipped = nullptr;  // only for bytes that this kernel allocated

  // It is no aggregate, since GCC 12 destroys an aggregate's base twice if a later part throws.
  Operand() = default;
  Operand(Layout layout, Tensor tensor, ElementFormat format = {})
      : Layout(std::move(layout)), tensor(std::move(tensor)), format(std::move(format)) {}

  static Operand Plain(Tensor tensor);
  static Operand Allocate(const Dims& dims, int block);
  static Operand Allocate(const Dims& dims, const ElementFormat& format);

  float* data() const { return tensor.data(); }
  int rank() const { return dims.size(); }

  // Returns this tensor in the given layout, without a copy if it is in that one already.
  Operand In(int other_block) const;
  // The same for an element type. Only float32 may stay blocked. ops/overflow.h deals with what
  // does not fit in bytes.
  Operand As(const Context&, const ElementFormat& other) const;

  // Views a tensor that is not blocked as a matrix with a row for each pixel.
  int64_t rows() const { return dims.empty() ? 1 : Count({dims.begin(), dims.end() - 1}); }
  TypedMatrix View() const;
  // The size of the first axis, along which requests are batched.
  int64_t images() const { return dims.size() < 2 ? 1 : dims[0]; }
};

// Data input `index` of a layout-dependent op, checked against its metadata.
Operand ReadNarrow(const Call& call, int index);
// Reads the same input, converted to float32.
Operand Read(const Call& call, int index);
void Write(const Call& call, int index, const Operand& operand);

// The channels of `out` from `column` on become map(in). The map is for all of out's channels, and
// an addend, unless it is null, comes before its activation.
void RequantizeInto(const Context&, const Operand& in, const Operand* addend,
                    const ChannelMap<float>&, int64_t column, Operand& out);

}  // namespace mkl
