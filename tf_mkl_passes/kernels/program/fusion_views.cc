// A fusion's steps that only move elements.
#include <numeric>

#include "program/fusion_steps.h"
#include "program/slice_index.h"
#include "program/stock_step.h"

namespace mkl {
namespace {

using Pieces = std::vector<std::pair<Lazy, Dims>>;

// A vector with one number for each axis of `x`.
Dims ForEachAxis(const Tensor& numbers, const Lazy& x) {
  const Dims list = Sizes(numbers);
  MKL_REQUIRE(list.size() == x.dims.size(),
              "Expected a number for each axis of " + Show(x.dims) + ", not " + Show(list));
  return list;
}

Lazy Transpose(const FusionStep& step) {
  const Lazy& x = step.Input(0);
  Dims order = ForEachAxis(step.Integers(1), x);
  AxesIn(step.Integers(1), order.size());
  for (int64_t& axis : order) axis = AxisIn(axis, order.size());
  return step.tensors.Transpose(x, order);
}

Lazy StridedSlice(const FusionStep& step) {
  Lazy x = step.Input(0);
  Dims dims;
  const std::vector<Cut> cuts = SliceIndex(Attributes(step.node))
                                    .CutsOf(Sizes(step.Integers(1)), Sizes(step.Integers(2)),
                                            Sizes(step.Integers(3)), x.dims, dims);
  for (size_t axis = 0; axis < cuts.size(); ++axis) {
    x = step.tensors.Slice(x, axis, cuts[axis].first, cuts[axis].count, cuts[axis].stride);
  }
  return Reshaped(x, dims);
}

Lazy Slice(const FusionStep& step) {
  Lazy x = step.Input(0);
  const Dims begins = ForEachAxis(step.Integers(1), x), sizes = ForEachAxis(step.Integers(2), x);
  for (size_t axis = 0; axis < begins.size(); ++axis) {
    const int64_t first = begins[axis], whole = x.dims[axis];
    MKL_REQUIRE(first >= 0 && first <= whole && sizes[axis] >= -1 && sizes[axis] <= whole - first,
                "Cannot slice " + Show(sizes) + " at " + Show(begins) + " out of " +
                    Show(step.Input(0).dims));
    x = step.tensors.Slice(x, axis, first, sizes[axis] < 0 ? whole - first : sizes[axis]);
  }
  return x;
}

Lazy Reverse(const FusionStep& step) {
  Lazy x = step.Input(0);
  Sizes(step.Integers(1));  // it must be a vector
  const std::vector<bool> is_reversed = AxesIn(step.Integers(1), x.dims.size());
  for (size_t axis = 0; axis < x.dims.size(); ++axis) {
    if (is_reversed[axis]) x = step.tensors.Slice(x, axis, x.dims[axis] - 1, x.dims[axis], -1);
  }
  return x;
}

// Cuts the axis into these lengths, one of which may be -1 for the rest.
std::vector<Lazy> Parts(LazyTensors& tensors, const Lazy& x, int64_t axis, Dims lengths) {
  const int64_t whole = x.dims[axis];
  const std::string problem = "Cannot split " + Show(x.dims) + " into " + Show(lengths);
  int64_t rest = whole;
  for (int64_t length : lengths) {
    MKL_REQUIRE(length >= -1 && length <= rest, problem);
    rest -= std::max<int64_t>(length, 0);
  }
  const int64_t open = std::count(lengths.begin(), lengths.end(), -1);
  MKL_REQUIRE(open == 1 || (open == 0 && rest == 0), problem);
  std::replace(lengths.begin(), lengths.end(), int64_t{-1}, rest);
  std::vector<Lazy> parts;
  int64_t first = 0;
  for (int64_t length : lengths)
    parts.push_back(tensors.Slice(x, axis, (first += length) - length, length));
  return parts;
}

std::vector<Lazy> SplitEqually(const FusionStep& step) {
  const Lazy& x = step.Input(1);
  const int64_t axis = AxisIn(OnlyInteger(step.Integers(0)), x.dims.size());
  const int64_t count = step.node.Int("num_split");
  return Parts(step.tensors, x, axis, Dims(count, x.dims[axis] / count));
}

std::vector<Lazy> SplitByLengths(const FusionStep& step) {
  const Lazy& x = step.Input(0);
  const int64_t axis = AxisIn(OnlyInteger(step.Integers(2)), x.dims.size());
  return Parts(step.tensors, x, axis, Sizes(step.Integers(1)));
}

std::vector<Lazy> Unpack(const FusionStep& step) {
  const Lazy& x = step.Input(0);
  const int64_t axis = AxisIn(step.Option("axis"), x.dims.size());
  std::vector<Lazy> parts = Parts(step.tensors, x, axis, Dims(step.node.Int("num"), 1));
  for (Lazy& part : parts) part.dims.erase(part.dims.begin() + axis);
  return parts;
}

Lazy BroadcastTo(const FusionStep& step) {
  const Lazy& x = step.Input(0);
  const Dims dims = Sizes(step.Integers(1));
  MKL_REQUIRE(Broadcast(x.dims, dims) == dims,
              "Cannot broadcast " + Show(x.dims) + " to " + Show(dims));
  return step.tensors.BroadcastTo(x, dims);
}

Lazy Fill(const FusionStep& step) {
  MKL_REQUIRE(step.Input(1).dims.empty(), "The value must be a scalar");
  return step.tensors.BroadcastTo(step.Input(1), ShapeIn(step.Integers(0)));
}

Lazy TileCopies(const FusionStep& step) {
  const Lazy& x = step.Input(0);
  const Dims times = ForEachAxis(step.Integers(1), x);
  Dims once, repeated, dims;
  for (size_t axis = 0; axis < times.size(); ++axis) {
    once.insert(once.end(), {1, x.dims[axis]});
    repeated.insert(repeated.end(), {times[axis], x.dims[axis]});
    dims.push_back(Count({times[axis], x.dims[axis]}));
  }
  return Reshaped(step.tensors.BroadcastTo(Reshaped(x, once), repeated), dims);
}

Lazy Concatenated(LazyTensors& tensors, const std::vector<Lazy>& parts, int64_t axis) {
  Dims dims = parts[0].dims, start(dims.size());
  Pieces pieces;
  for (const Lazy& part : parts) {
    if (part.dims.size() == dims.size()) dims[axis] = part.dims[axis];
    MKL_REQUIRE(part.dims == dims,
                "Cannot concatenate " + Show(parts[0].dims) + " and " + Show(part.dims));
    pieces.emplace_back(part, start);
    Count({start[axis] += dims[axis]});  // throws before the sum can overflow
  }
  dims[axis] = start[axis];
  return tensors.Assemble(dims, pieces);
}

Lazy Concat(const FusionStep& step) {
  const int count = step.input_count() - 1;
  const std::vector<Lazy> parts = step.FirstInputs(count);
  return Concatenated(step.tensors, parts,
                      AxisIn(OnlyInteger(step.Integers(count)), parts[0].dims.size()));
}

Lazy Pack(const FusionStep& step) {
  std::vector<Lazy> parts = step.FirstInputs(step.input_count());
  const Dims dims = parts[0].dims;
  const int64_t axis = AxisIn(step.Option("axis"), dims.size() + 1);
  for (Lazy& part : parts) {
    MKL_REQUIRE(part.dims == dims,
                "Shapes of all inputs must match: " + Show(dims) + " and " + Show(part.dims));
    part.dims.insert(part.dims.begin() + axis, 1);
  }
  return Concatenated(step.tensors, parts, axis);
}

// The sizes before and after each axis, in turn.
Dims PaddingsOf(const FusionStep& step) {
  const Tensor& given = step.Integers(1);
  const int64_t rank = step.Input(0).dims.size();
  MKL_REQUIRE((given.dims() == Dims{rank, 2}), "The paddings must have two numbers for each axis");
  const Dims paddings = Sizes(given.As({2 * rank}));
  for (int64_t size : paddings) Count({size});  // throws on a negative one
  return paddings;
}

Lazy Pad(const FusionStep& step) {
  const Lazy& x = step.Input(0);
  const Lazy fill = step.input_count() > 2 ? step.Input(2) : step.tensors.Number(0);
  MKL_REQUIRE(fill.dims.empty(), "The value to pad with must be a scalar");
  const Dims paddings = PaddingsOf(step);
  Dims dims = x.dims, start;
  for (size_t axis = 0; axis < dims.size(); ++axis) start.push_back(paddings[2 * axis]);
  Pieces pieces = {{x, start}};
  // Each axis adds a slab on both sides of what has been padded so far.
  for (size_t axis = dims.size(); axis-- > 0;) {
    const int64_t before = paddings[2 * axis], after = paddings[2 * axis + 1];
    for (const Range side :
         {Range{before + x.dims[axis], before + x.dims[axis] + after}, {0, before}}) {
      dims[axis] = side.size(), start[axis] = side.begin;
      pieces.emplace_back(step.tensors.BroadcastTo(fill, dims), start);
    }
    dims[axis] = before + x.dims[axis] + after;
  }
  return step.tensors.Assemble(dims, pieces);
}

Lazy Roll(const FusionStep& step) {
  const Lazy& x = step.Input(0);
  const Dims shifts = ShapeIn(step.Integers(1)), axes = ShapeIn(step.Integers(2));
  MKL_REQUIRE(!x.dims.empty() && step.Integers(1).dims() == step.Integers(2).dims(),
              "A roll needs a tensor with axes, and one shift for each axis that it names");
  Dims totals(x.dims.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = AxisIn(axes[i], x.dims.size()), size = std::max<int64_t>(x.dims[axis], 1);
    totals[axis] = (totals[axis] + shifts[i] % size + size) % size;
  }
  Pieces pieces = {{x, Dims(x.dims.size())}};
  for (size_t axis = 0; axis < totals.size(); ++axis) {
    const int64_t shift = totals[axis], rest = x.dims[axis] - shift;
    for (size_t i = 0, count = pieces.size(); shift && x.expression && i < count; ++i) {
      pieces.emplace_back(step.tensors.Slice(pieces[i].first, axis, rest, shift), pieces[i].second);
      pieces[i].first = step.tensors.Slice(pieces[i].first, axis, 0, rest);
      pieces[i].second[axis] = shift;
    }
  }
  return step.tensors.Assemble(x.dims, pieces);
}

// DepthToSpace and SpaceToDepth, on images whose channels are last.
template <bool kToSpace>
Lazy MoveBlocks(const FusionStep& step) {
  const Lazy& x = step.Input(0);
  const int64_t block = step.node.Int("block_size"), area = Count({block, block});
  const Dims& d = x.dims;
  MKL_REQUIRE(
      d.size() == 4 && block > 0 && (kToSpace ? d[3] % area : d[1] % block + d[2] % block) == 0,
      "Blocks of " + std::to_string(block) + " do not fit " + Show(d));
  const Dims split = kToSpace ? Dims{d[0], d[1], d[2], block, block, d[3] / area}
                              : Dims{d[0], d[1] / block, block, d[2] / block, block, d[3]};
  const Dims dims = kToSpace ? Dims{d[0], Count({d[1], block}), Count({d[2], block}), d[3] / area}
                             : Dims{d[0], d[1] / block, d[2] / block, Count({d[3], area})};
  return Reshaped(step.tensors.Transpose(Reshaped(x, split), {0, 1, 3, 2, 4, 5}), dims);
}

const OnLoad registration([] {
  RegisterFusionStep("Transpose", Transpose);
  RegisterFusionStep("StridedSlice", StridedSlice);
  RegisterFusionStep("Slice", Slice);
  RegisterFusionStep("ReverseV2", Reverse);
  RegisterFusionStep("BroadcastTo", BroadcastTo);
  RegisterFusionStep("Fill", Fill);
  RegisterFusionStep("Tile", TileCopies);
  RegisterFusionStep("ConcatV2", Concat);
  RegisterFusionStep("Pack", Pack);
  RegisterFusionStep("Pad", Pad);
  RegisterFusionStep("PadV2", Pad);
  RegisterFusionStep("Roll", Roll);
  RegisterFusionStep("DepthToSpace", MoveBlocks<true>);
  RegisterFusionStep("SpaceToDepth", MoveBlocks<false>);
  FusionSteps()["Split"] = SplitEqually;
  FusionSteps()["SplitV"] = SplitByLengths;
  FusionSteps()["Unpack"] = Unpack;
});

}  // namespace
}  // namespace mkl
