// An image as the left matrix of a product, with a row for each output pixel.
#pragma once

#include "compute/context.h"
#include "compute/shapes.h"

namespace mkl {

// The image is read in place, unless it needs padding. That is zeros, or else `blanks` has a pixel
// for each image.
template <typename T>
class Patches {
 public:
  Patches(const Context&, const ConvShape&, const T* image, const T* blanks = nullptr);
  Patches(const Patches&) = delete;
  Patches& operator=(const Patches&) = delete;

  // Returns the rows without their offsets, which Locate writes.
  const MatrixRows<T>& rows() const { return rows_; }
  void Locate(Range pixels, int64_t* offsets) const;

  // The same convolution without padding, on the image at rows().data.
  ConvShape padded() const {
    ConvShape s = shape_;
    s.y.in = height_, s.x.in = width_;
    s.y.before = s.y.after = s.x.before = s.x.after = 0;
    return s;
  }

 private:
  const ConvShape& shape_;
  int64_t height_, width_;
  Array<T> padded_;
  Dims taps_;
  MatrixRows<T> rows_;
};

}  // namespace mkl
