// What a decoder does to its cache: it writes a part, appends rows, or reorders its beams. Each
// works in place if nothing else refers to the cache.
#include <algorithm>
#include <cmath>
#include <utility>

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

// The tensor's bound, now that the update is a part of it.
void RaiseBound(const Context& context, const Tensor& tensor, float before, const Tensor& update) {
  tensor.set_bound(std::isnan(before) ? LargestMagnitude(context, tensor)
                                      : std::max(LargestMagnitude(context, update), before));
}

// The tensor itself if nothing else refers to it, or else a copy.
Tensor Writable(const Context& context, Tensor x) {
  if (x.is_exclusive()) return x;
  if (x.type() == TF_FLOAT) context.tally.Add(Algorithm::kCacheCopy);  // and not the tokens
  const Tensor copy = Tensor::Snug(x.type(), x.dims());
  std::copy_n(x.data<char>(), x.bytes(), copy.data<char>());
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
  if (out.type() == TF_FLOAT) RaiseBound(context, out, out.bound(), update);
  if (auto& kinship = out.kinship()) {
    Range own = {0, 1};
    for (size_t axis = 1; axis < dims.size(); ++axis) {
      const int64_t start = std::clamp<int64_t>(starts[axis], 0, dims[axis] - part[axis]);
      own = {own.begin * dims[axis] + start, (own.end - 1) * dims[axis] + start + part[axis]};
    }
    Range& all = kinship->written;
    all = all.size() ? Range{std::min(all.begin, own.begin), std::max(all.end, own.end)} : own;
  }
  return out;
}

// A concat on the first axis. A copy gets room for half as many rows again.
Tensor AppendRows(const Call& call) {
  const Tensor rows = call.Input(1);
  Tensor out = call.Take(0);
  Dims dims = out.dims();
  MKL_REQUIRE(!dims.empty() && dims.size() == rows.dims().size() &&
                  std::equal(dims.begin() + 1, dims.end(), rows.dims().begin() + 1),
              "Cannot concatenate " + Show(dims) + " and " + Show(rows.dims()));
  dims[0] += rows.dims()[0];
  const int64_t kept = out.size(), size = Count(dims);
  if (size == 0) return Tensor::Floats(dims);
  const float bound = out.bound();
  if (!out.Resize(dims)) {
    call.context().tally.Add(Algorithm::kCacheCopy);
    const Tensor old = std::exchange(out, Tensor::Snug(TF_FLOAT, {size + size / 2}));
    out.Resize(dims);
    std::copy_n(old.data(), kept, out.data());
  }
  std::copy_n(rows.data(), rows.size(), out.data() + kept);
  if (rows.size()) RaiseBound(call.context(), out, bound, rows);
  return out;
}

// Puts these columns of the rows with these ids side by side.
void GatherRows(const Context& context, const Tensor& x, const Dims& ids, Range columns,
                float* out) {
  const int64_t width = x.size() / x.dims()[0], size = columns.size();
  context.ParallelRanges(ids.size(), size, [&](int64_t i, int64_t end) {
    for (; i < end; ++i)
      std::copy_n(x.data() + ids[i] * width + columns.begin, size, out + i * size);
  });
}

// Beams soon share all but their latest tokens, so `written` can forget the earlier ones.
void ForgetWhatAgrees(const Tensor& x, Kinship& kinship) {
  const Dims& families = kinship.families;
  const int64_t width = x.size() / families.size();
  Range& written = kinship.written;
  int64_t agreed = written.size();
  for (size_t row = 0; row < families.size() && agreed; ++row) {
    const int64_t first =
        std::find(families.begin(), families.end(), families[row]) - families.begin();
    const uint32_t* const bits = x.data<uint32_t>() + written.begin;
    const uint32_t* const own = bits + row * width;
    if (first != int64_t(row))
      agreed = std::mismatch(own, own + agreed, bits + first * width).first - own;
  }
  written.begin += agreed;
}

// A gather on the first axis. Among rows of one family, it moves only the part that may differ.
Tensor ReorderRows(const Call& call) {
  const Context& context = call.context();
  const Tensor x = call.Take(0);
  const Dims ids = Sizes(call.Input(1));
  Dims dims = x.dims();
  MKL_REQUIRE(!dims.empty(), "A scalar has no rows to gather");
  const int64_t rows = std::exchange(dims[0], ids.size());
  if (Count(dims) == 0) return Tensor::Floats(dims);
  std::optional<Kinship>& kinship = x.kinship();
  bool is_in_place = x.is_exclusive() && kinship && dims == x.dims();
  for (size_t i = 0; i < ids.size(); ++i) {
    MKL_REQUIRE(ids[i] >= 0 && ids[i] < rows,
                "Index " + std::to_string(ids[i]) + " is not in [0, " + std::to_string(rows) + ")");
    is_in_place = is_in_place && kinship->families[i] == kinship->families[ids[i]];
  }
  const int64_t width = x.size() / rows;
  if (!is_in_place) {
    context.tally.Add(Algorithm::kCacheCopy);
    const Tensor out = Tensor::Snug(TF_FLOAT, dims);
    GatherRows(context, x, ids, {0, width}, out.data());
    out.set_bound(x.bound());
    Kinship& own = out.kinship().emplace(Kinship{ids, kinship ? kinship->written : Range{0, 0}});
    for (int64_t& id : own.families) id = kinship ? kinship->families[id] : id;
    return out;
  }
  const Range columns = kinship->written;
  const Arena::Scope unplanned(nullptr);  // this size changes from token to token
  const Tensor moved = Tensor::Floats({rows, columns.size()});
  GatherRows(context, x, ids, columns, moved.data());
  context.ParallelRanges(rows, columns.size(), [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      std::copy_n(moved.data() + i * columns.size(), columns.size(),
                  x.data() + i * width + columns.begin);
    }
  });
  ForgetWhatAgrees(x, *kinship);
  return x;
}

const OnLoad registration([] {
  RegisterStep<SimpleStep<UpdateSlice>>({"XlaDynamicUpdateSlice",
                                         {"x: T", "update: T", "starts: Tindices"},
                                         {"y: T"},
                                         {kMovedTypes, "Tindices: {int32, int64}"}});
  Register<SimpleStep<AppendRows>>({"_MklAppendRows", {"x: T", "rows: T"}, {"y: T"}, {}});
  Register<SimpleStep<ReorderRows>>(
      {"_MklReorderRows", {"x: T", "ids: Tindices"}, {"y: T"}, {"Tindices: {int32, int64}"}});
});

}  // namespace
}  // namespace mkl
