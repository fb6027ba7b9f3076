// Convolution by oneDNN's primitive, on NHWC or a channel-blocked layout.
#pragma once

#include <mutex>

#include "compute/shapes.h"
#include "compute/weights.h"

namespace mkl::onednn {

// A primitive for one shape.
class Convolution {
 public:
  virtual ~Convolution() = default;
  // The channel block of both the input and the output.
  virtual int block() const = 0;
  // If it was made with `sum`, `out` holds the addend beforehand.
  virtual void Run(const Context&, const float* in, const Weights<float>&, const float* bias,
                   float* out) const = 0;
};

// One kernel's primitives, for the shapes that it saw last.
class Convolutions {
 public:
  explicit Convolutions(bool channel_blocked) : channel_blocked_(channel_blocked) {}

  std::shared_ptr<const Convolution> For(const Context&, const ConvShape&, bool bias,
                                         bool sum) const;

 private:
  struct Primitive;

  const bool channel_blocked_;
  mutable std::mutex mutex_;
  mutable std::vector<std::shared_ptr<const Primitive>> primitives_;  // most recent last
};

}  // namespace mkl::onednn
