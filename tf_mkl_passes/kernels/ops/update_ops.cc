// An optimizer's work on a variable, which for a table is bound by memory.
#include <algorithm>
#include <numeric>

#include "compute/elementwise.h"
#include "compute/formula.h"
#include "ops/ids.h"
#include "ops/op.h"

namespace mkl {
namespace {

// What UnsortedSegmentSum would make of a sparse gradient, a part at a time.
class Scattered {
 public:
  Scattered(Tensor rows, const Tensor& ids, const Tensor& count)
      : rows_(std::move(rows)),
        ids_(Integers(ids.As({ids.size()}))),
        width_(Channels(rows_.dims())),
        order_(ids_.size()) {
    Dims expected = ids.dims();
    expected.push_back(width_);
    MKL_REQUIRE(rows_.dims() == expected && count.size() == 1,
                "Rows of " + Show(rows_.dims()) + " do not fit ids of " + Show(ids.dims()));
    dims_ = {Count(Integers(count)), width_};
    for (size_t i = 0; i < ids_.size(); ++i) {
      MKL_REQUIRE(ids_[i] < dims_[0], "segment_ids[" + std::to_string(i) +
                                          "] = " + std::to_string(ids_[i]) +
                                          " is out of range [0, " + std::to_string(dims_[0]) + ")");
    }
    std::iota(order_.begin(), order_.end(), 0);
    std::stable_sort(order_.begin(), order_.end(),
                     [&](auto a, auto b) { return ids_[a] < ids_[b]; });
  }

  const Dims& dims() const { return dims_; }

  void operator()(Range part, float* out) const {
    std::fill_n(out, part.size(), 0.f);
    auto is_before = [&](int64_t i) { return ids_[i] < part.begin / width_; };
    auto at = std::partition_point(order_.begin(), order_.end(), is_before);
    for (; at != order_.end() && ids_[*at] * width_ < part.end; ++at) {
      const int64_t start = ids_[*at] * width_, end = std::min(part.end, start + width_);
      for (int64_t i = std::max(start, part.begin); i < end; ++i) {
        out[i - part.begin] += rows_.data()[*at * width_ + i - start];
      }
    }
  }

 private:
  Tensor rows_;
  Dims ids_;
  int64_t width_;
  Dims order_, dims_;
};

// Takes variables of one shape through a formula, in place. The first values are the variables as
// they are at that step, and the inputs follow. A step whose entry of `targets` is not -1 writes
// its result over that variable, whose shape its last operand must have.
//
// Each input broadcasts to the variables' shape. One that is marked in `scattered` is rows, and
// takes two of `ids`: they are the inputs of an UnsortedSegmentSum.
class UpdateOp : public Kernel {
 public:
  UpdateOp(const Attributes& a, int64_t variables, Dims targets)
      : variables_(variables),
        targets_(std::move(targets)),
        scattered_(a.Ints("scattered", a.Int("N"), 0)),
        formula_(variables + a.Int("N"), a.Strings("ops"),
                 a.Ints("operands", 2 * targets_.size(), 0)) {
    MKL_REQUIRE(!targets_.empty(), "The formula is empty");
    for (int64_t target : targets_) MKL_REQUIRE(target < variables, "A target is no variable");
  }

  void Compute(const Call& call) const override {
    call.WithVariables(FirstInputs(variables_), Call::kWrite, [&](const Call::Buffers& variables) {
      const Tensor& first = variables[0];
      std::vector<Value<float>> values;
      std::vector<Dims> shapes(variables_, first.dims());
      for (const Tensor& variable : variables) {
        MKL_REQUIRE(variable.type() == TF_FLOAT && variable.dims() == first.dims(),
                    "The variables must be float32, and of one shape");
        values.push_back({variable.data(), first.size()});
      }
      std::vector<Tensor> inputs;
      for (int i = variables_, next = formula_.inputs(); i < formula_.inputs(); ++i) {
        Tensor& x = inputs.emplace_back(call.Input(i));
        if (scattered_[i - variables_]) {
          MKL_REQUIRE(next + 1 < call.input_count(), "Scattered rows have no ids");
          const Scattered sums(x, call.Input(next), call.Input(next + 1));
          next += 2;
          if (sums.dims() == first.dims()) {
            values.push_back({nullptr, first.size(), nullptr, sums});
            shapes.push_back(sums.dims());
            continue;
          }
          x = Tensor::Floats(sums.dims());
          if (x.size() > 0) sums({0, x.size()}, x.data());
        }
        values.push_back(Broadcasting(x, first));
        shapes.push_back(x.dims());
      }
      for (int64_t target : targets_) {
        const auto& [op, x, y] = formula_.StepOf(values.size());
        if (target >= 0) RequireFit(shapes[y] == first.dims(), shapes[y], first);
        shapes.push_back(Broadcast(shapes[x], shapes[y]));
        values.push_back({nullptr, std::max(values[x].size, values[y].size),
                          target < 0 ? nullptr : variables[target].data()});
      }
      if (first.size() > 0) Evaluate(call.context(), formula_, std::move(values), first.size());
    });
  }

  Route Explain(const Question&) const override {
    return Route::Own("the element-wise interpreter, in place");
  }

 private:
  static void RequireFit(bool fits, const Dims& dims, const Tensor& variable) {
    MKL_REQUIRE(fits, "Cannot update variable with shape " + Show(variable.dims()) +
                          " using a Tensor with shape " + Show(dims));
  }

  static Value<float> Broadcasting(const Tensor& x, const Tensor& variable) {
    const Dims& dims = variable.dims();
    RequireFit(Broadcast(x.dims(), dims) == dims, x.dims(), variable);
    if (x.size() == 1 || x.size() == variable.size()) return {x.data(), x.size()};
    auto repeat = [=, own = WithRank(x.dims(), dims.size())](Range part, float* to) {
      Repeat<float>({x.data(), own}, dims, part, to);
    };
    return {nullptr, variable.size(), nullptr, repeat};
  }

  const int64_t variables_;
  const Dims targets_, scattered_;
  const Formula formula_;
};

Kernel* MakeUpdates(const Attributes& a) {
  return new UpdateOp(a, a.Int("num_variables"), a.Ints("targets", a.Strings("ops").size(), -1));
}

// Models of an earlier format have an op for one variable, which its last step writes.
Kernel* MakeOneUpdate(const Attributes& a) {
  Dims targets(a.Strings("ops").size(), -1);
  if (!targets.empty()) targets.back() = 0;
  return new UpdateOp(a, 1, targets);
}

// ResourceScatterAdd or ResourceScatterSub, with the table's rows fetched ahead of their turn.
// With `is_read_whole`, it leaves the variable out of TensorFlow's mode for sparse access, in which
// each whole read makes a copy.
class ScatterOp : public Kernel {
 public:
  explicit ScatterOp(const Attributes& a)
      : sign_(a.Bool("subtracts") ? -1 : 1),
        access_(a.Bool("is_read_whole") ? Call::kWrite : Call::kRows) {}

  void Compute(const Call& call) const override {
    const Tensor given = call.Input(1), rows = call.Input(2);
    const Dims ids = Integers(given.As({given.size()}));
    call.WithVariables({0}, access_, [&](const Call::Buffers& buffers) {
      const Tensor& table = buffers[0];
      const Dims& dims = table.dims();
      MKL_REQUIRE(table.type() == TF_FLOAT && !dims.empty(), "A table must have rows of float32");
      Dims expected = given.dims();
      expected.insert(expected.end(), dims.begin() + 1, dims.end());
      MKL_REQUIRE(rows.dims() == expected,
                  "Must have updates.shape = indices.shape + params.shape[1:], got " +
                      Show(rows.dims()) + ", " + Show(given.dims()) + " and " + Show(dims));
      CheckIds(ids, dims[0], &given.dims());
      if (rows.size() == 0) return;
      // Each row of the table belongs to one task, so repeated ids add up in their order.
      const Context& context = call.context();
      const int64_t tasks = TasksWorth(kElementWork * rows.size(), context.machine.threads);
      context.ParallelFor(tasks, [&](int64_t task) {
        Dims own;
        for (size_t i = 0; i < ids.size(); ++i) {
          if (tasks == 1 || ids[i] % tasks == task) own.push_back(i);
        }
        Add(ids, own, rows.data(), rows.size() / ids.size(), table.data());
      });
    });
  }

  Route Explain(const Question&) const override { return Route::Own("rows added in place"); }

 private:
  void Add(const Dims& ids, const Dims& own, const float* rows, int64_t width, float* table) const {
    constexpr size_t kAhead = 16;
    for (size_t i = 0; i < own.size(); ++i) {
      if (i + kAhead < own.size()) __builtin_prefetch(table + ids[own[i + kAhead]] * width, 1);
      float* const to = table + ids[own[i]] * width;
      const float* const from = rows + own[i] * width;
      for (int64_t c = 0; c < width; ++c) to[c] += sign_ * from[c];
    }
  }

  const float sign_;
  const Call::Access access_;
};

// Whether each row of a matrix has a zero or a NaN.
class HasNoInverseOp : public Kernel {
 public:
  explicit HasNoInverseOp(const Attributes&) {}

  void Compute(const Call& call) const override {
    const Tensor x = call.Input(0);
    MKL_REQUIRE(x.dims().size() == 2, "Expected a matrix, not " + Show(x.dims()));
    const Tensor out = Tensor::Of(TF_BOOL, {x.dims()[0]});
    const int64_t width = x.dims()[1];
    const auto find = call.context().kernels<float>().find_zeros;
    call.context().ParallelRanges(out.size(), width, [&](int64_t begin, int64_t end) {
      find(x.data() + begin * width, end - begin, width, out.data<bool>() + begin);
    });
    call.SetOutput(0, out);
  }

  Route Explain(const Question&) const override { return Route::Own("a search of each row"); }
};

const OnLoad registration([] {
  Register<MakeUpdates>(
      {"_MklUpdates",
       {"variables: num_variables * resource", "inputs: N * T", "ids: Tids"},
       {},
       {"num_variables: int >= 1", "N: int >= 0", "Tids: list(type) >= 0", "scattered: list(int)",
        "ops: list(string)", "operands: list(int)", "targets: list(int)"}});
  Register<MakeOneUpdate>({"_MklUpdate",
                           {"variable: resource", "inputs: N * T", "ids: Tids"},
                           {},
                           {"N: int >= 0", "Tids: list(type) >= 0", "scattered: list(int)",
                            "ops: list(string)", "operands: list(int)"}});
  Register<ScatterOp>({"_MklScatter",
                       {"variable: resource", "ids: Tids", "rows: T"},
                       {},
                       {"Tids: {int32, int64}", "subtracts: bool", "is_read_whole: bool = false"}});
  Register<HasNoInverseOp>({"_MklHasZeroOrNan", {"x: T"}, {"found: bool"}, {}});
});

}  // namespace
}  // namespace mkl
