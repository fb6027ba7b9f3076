// The step that writes part of a tensor, as a decoder does with its cache.
#include <algorithm>
#include <cmath>

#include "program/stock_step.h"
#include "simd/narrow.h"

namespace mkl {
namespace {

// NaN if a number is not finite.
float LargestMagnitude(const Context& context, const Tensor& tensor) {
  const auto [low, high] = NarrowKernelsFor(context.machine.isa)
                               .extent({tensor.data(), nullptr, nullptr, tensor.size()});
  return std::max(-low, high);
}

// The tensor itself if nothing else refers to it, or else a copy.
Tensor Writable(const Context& context, Tensor x) {
  if (x.is_exclusive()) return x;
  if (x.type() == TF_FLOAT) context.tally.Add(Algorithm::kCacheCopy);  // and not the tokens
  const Tensor copy = x.Copy();
  copy.set_bound(x.bound());
  return copy;
}

// As in XLA, a start that would leave part of the update outside is moved until all of it fits.
Tensor UpdateSlice(const Call& call) {
  const Context& context = call.context();
  const Tensor update = call.Input(1);
  const Dims starts = Sizes(call.Input(2)), &part = update.dims();
  const Tensor out = Writable(context, call.Take(0));
  const Dims& dims = out.dims();
  MKL_REQUIRE(starts.size() == dims.size() && part.size() == dims.size() &&
                  std::equal(part.begin(), part.end(), dims.begin(), std::less_equal<>()),
              "Cannot write " + Show(part) + " into " + Show(dims) + " at " + Show(starts));
  if (update.size() == 0) return out;

  size_t outer = dims.size();  // the axes from this one on are copied as one run
  while (outer > 0 && part[outer - 1] == dims[outer - 1]) --outer;
  outer -= outer > 0;
  const int64_t runs = Count({part.begin(), part.begin() + outer}), run = update.bytes() / runs;
  context.ParallelRanges(runs, DivUp(run, sizeof(float)), [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      int64_t offset = 0, pitch = update.bytes() / update.size(), rest = i;
      for (size_t axis = dims.size(); axis-- > 0; pitch *= dims[axis]) {
        offset += std::clamp<int64_t>(starts[axis], 0, dims[axis] - part[axis]) * pitch;
        if (axis < outer) offset += rest % part[axis] * pitch, rest /= part[axis];
      }
      std::copy_n(update.data<char>() + i * run, run, out.data<char>() + offset);
    }
  });
  if (out.type() == TF_FLOAT) {
    const float before = out.bound();
    out.set_bound(std::isnan(before) ? LargestMagnitude(context, out)
                                     : std::max(LargestMagnitude(context, update), before));
  }
  return out;
}

const OnLoad registration([] {
  RegisterStep<SimpleStep<UpdateSlice>>({"XlaDynamicUpdateSlice",
                                         {"x: T", "update: T", "starts: Tindices"},
                                         {"y: T"},
                                         {kMovedTypes, "Tindices: {int32, int64}"}});
});

}  // namespace
}  // namespace mkl
