// An image as the left matrix of a product, with a row for each output pixel.
#pragma once

#include "compute/context.h"
#include "compute/shapes.h"

namespace mkl {

// The image is read in place, unless it needs padding. That is zeros, or else `blanks` has a pixel
// for each image. Of a long sequence, only the two ends are copied, unless `pads_whole` is set.
template <typename T>
class Patches {
 public:
  Patches(const Context&, const ConvShape&, const T* image, const T* blanks = nullptr,
          bool pads_whole = false);
  Patches(const Patches&) = delete;
  Patches& operator=(const Patches&) = delete;

  // Returns the rows without their offsets, which Locate writes.
  const MatrixRows<T>& rows() const { return rows_; }
  void Locate(Range pixels, int64_t* offsets) const;

  // The same convolution without padding, on the image at rows().data. It needs `pads_whole`.
  ConvShape padded() const {
    ConvShape s = shape_;
    s.y.in = height_, s.x.in = width_;
    s.y.before = s.y.after = s.x.before = s.x.after = 0;
    return s;
  }

 private:
  // A padded copy of what the outputs from column `first` on read, with `width` pixels a row.
  struct End {
    Array<T> pixels;
    int64_t first = 0, width = 0;
  };
  End PaddedEnd(const Context&, const T* image, const T* blanks, Range columns) const;

  const ConvShape& shape_;
  int64_t height_, width_;
  Array<T> padded_;
  Range in_place_;     // the columns of the output that read from rows().data
  int64_t shift_ = 0;  // the padding on the left that is not there
  End ends_[2];
  Dims taps_;
  MatrixRows<T> rows_;
};

}  // namespace mkl
