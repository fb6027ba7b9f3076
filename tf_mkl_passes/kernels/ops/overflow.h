// Images that do not fit in int8, because they hold a NaN or an Inf or lie beyond the calibrated
// range.
//
// Such an image is computed again in float32, and the kernel's whole result is handed on as
// float32. The other images keep the values that their bytes stood for, or are computed again too
// if they share a block of pixels with it. So no request harms another.
#pragma once

#include <functional>

#include "ops/operand.h"

namespace mkl {

// The images, in order, that did not fit when this kernel wrote the tensor.
Dims OverflowedImages(const Operand& written);

// These images of a tensor, as one plain float32 batch. It is seen as `count` images of equal size.
Operand PickImages(const Context&, const Operand&, int64_t count, const Dims& images);

// `out` as float32, with these of its `count` images taken from the batch `exact`.
Operand ReplaceImages(const Context&, const Operand& out, int64_t count, const Dims& images,
                      const Operand& exact);

// `out` itself if all its images fit. `in_float32` computes the whole result again otherwise.
Operand WithOverflowsRecomputed(const Context&, const Operand& out,
                                const std::function<Operand()>& in_float32);

// Converts the tensor to this format, or leaves it in float32 if an image does not fit.
Operand Narrowed(const Context&, const Operand&, const ElementFormat&);

// A new tensor in this format, as far as it fits. `write` fills a tensor of any format.
Operand Written(const Context&, const Dims& dims, const ElementFormat&,
                const std::function<void(Operand&)>& write);

}  // namespace mkl
