// A recurrent layer's loop. Its results are the last states, and then each output: a value of the
// cell at every step, or at the last one alone.
#include <deque>

#include "compute/recurrence.h"
#include "ops/op.h"
#include "ops/weight_cache.h"

namespace mkl {
namespace {

// How a sequence is stored, as a sum of these. With none, it is [step, row, column].
constexpr int64_t kBatchFirst = 1, kReversed = 2, kLastOnly = 4;

template <typename T>
Series<T> SeriesOf(T* data, const Dims& dims, int64_t order) {
  const bool batch_first = order & kBatchFirst;
  const int64_t steps = dims[batch_first], rows = dims[!batch_first];
  const int64_t step = order & kLastOnly ? 0 : dims[2] * (batch_first ? 1 : rows);
  const int64_t row = rows == 1 ? 0 : dims[2] * (batch_first ? steps : 1);
  if (order & kReversed && data) return {data + (steps - 1) * step, -step, row};
  return {data, step, row};
}

Cell ReadCell(const Attributes& attributes) {
  using Instruction = Cell::Instruction;
  Cell cell = {attributes.Int("num_sequences"),
               attributes.Int("num_states"),
               attributes.Int("num_vectors"),
               {},
               {}};
  cell.next = attributes.Ints("next_states", cell.states, 0);
  const std::vector<std::string> ops = attributes.Strings("ops");
  const Dims operands = attributes.Ints("operands", 3 * ops.size(), 0);
  for (size_t i = 0; i < ops.size(); ++i) {
    Instruction step = {Instruction::kElementwise, operands[3 * i], operands[3 * i + 1],
                        operands[3 * i + 2]};
    if (ops[i] == "MatMul") step.kind = Instruction::kProduct;
    if (ops[i] == "Columns") step.kind = Instruction::kColumns;
    if (ops[i] == "Concat") step.kind = Instruction::kConcat;
    if (ops[i] == "Select") step.kind = Instruction::kSelect;
    if (step.kind == Instruction::kElementwise) step.op = ElementwiseOpNamed(ops[i]);
    cell.instructions.push_back(step);
  }
  return cell;
}

class RecurrenceOp : public Kernel {
 public:
  explicit RecurrenceOp(const Attributes& attributes)
      : cell_(ReadCell(attributes)),
        orders_(attributes.Ints("sequence_orders", cell_.sequences, 0)),
        outputs_(attributes.Ints("outputs", attributes.Int("num_outputs"), 0)),
        output_orders_(attributes.Ints("output_orders", outputs_.size(), 0)),
        needs_steps_(attributes.Bool("needs_steps")) {
    for (int64_t stable : attributes.Ints("stable_weights", attributes.Int("num_weights"), 0)) {
      caches_.emplace_back(stable);
    }
    for (int64_t order : orders_) MKL_REQUIRE(order < kLastOnly, "A sequence has every step");
    const int64_t values = cell_.inputs() + cell_.instructions.size();
    for (int64_t value : outputs_) MKL_REQUIRE(value < values, "An output is no value of the cell");
  }

  void Compute(const Call& call) const override {
    std::vector<Tensor> tensors;
    for (int i = 0; i < call.input_count(); ++i) tensors.push_back(call.Input(i));
    Dims widths, heights;
    Recurrence<float> r = {cell_, widths, 0, {}, {}, {}};
    for (int64_t i = 0; i < cell_.inputs(); ++i) {
      const bool is_sequence = i < cell_.sequences;
      const Dims dims = Checked(i, tensors[i].dims());
      const int64_t order = is_sequence ? orders_[i] : kLastOnly, first = order & kBatchFirst;
      if (i == 0) r.steps = dims[first];
      MKL_REQUIRE(!is_sequence || dims[first] >= r.steps,
                  "A sequence has fewer steps than the first");
      heights.push_back(dims[!first]), widths.push_back(dims[2]);
      r.inputs.push_back(SeriesOf<const float>(tensors[i].data(), dims, order));
    }
    MKL_REQUIRE(r.steps > 0 || !needs_steps_,
                "Tried to stack the outputs of a loop over an empty sequence");

    std::vector<ProductShape> shapes;
    int64_t work = 0;
    for (size_t i = 0; i < caches_.size(); ++i) {
      const Tensor& w = tensors[cell_.inputs() + i];
      MKL_REQUIRE(w.dims().size() == 2, "Weights must be a matrix, not " + Show(w.dims()));
      const int64_t depth = w.dims()[0], columns = w.dims()[1];
      shapes.push_back({1, depth, columns});
      r.weights.push_back(caches_[i].Find(w, {w.data(), depth, columns, columns, 1}));
      work += w.size();
    }
    widths = cell_.Widths(widths, shapes);
    int64_t batch = 1;
    for (int64_t height : heights) batch = Broadcast({batch}, {height})[0];
    // A state that the whole batch shares still advances when the batch is empty. One row of zeros
    // then stands in for each empty input, and the results that depend on those are dropped.
    const Tensor zeros =
        batch ? Tensor() : Tensor::Zeros({*std::max_element(widths.begin(), widths.end())});
    for (size_t i = 0; i < heights.size(); ++i) {
      if (heights[i] == 0) r.inputs[i] = {zeros.data(), 0, 0};
    }
    heights = cell_.Heights(heights, std::max<int64_t>(r.steps, 1));

    std::vector<Tensor> results;
    auto result = [&](int64_t value, int64_t order, bool is_state) {
      Dims dims = {order & kLastOnly ? 1 : r.steps, heights[value], widths[value]};
      if (order & kBatchFirst) std::swap(dims[0], dims[1]);
      const Dims shown(dims.begin() + is_state, dims.end());
      results.push_back(r.steps ? Tensor::Floats(shown) : Tensor::Zeros(shown));
      if (heights[value] == 0) return;
      r.results.push_back({value, SeriesOf(results.back().data(), dims, order), heights[value]});
    };
    for (int64_t value : cell_.next) result(value, kLastOnly, true);
    for (size_t i = 0; i < outputs_.size(); ++i) result(outputs_[i], output_orders_[i], false);
    if (r.steps == 0) {
      std::copy_n(tensors.begin() + cell_.sequences, cell_.states, results.begin());
    } else if (!r.results.empty()) {
      const Context& context = call.context();
      Recur(context,
            PlanRecurrence(context.machine, kTypeOf<float>, std::max<int64_t>(batch, 1), r.steps,
                           work),
            r);
    }
    for (size_t i = 0; i < results.size(); ++i) call.SetOutput(i, results[i]);
  }

  bool IsSerial(const Call& call) const override {
    const Dims dims = call.Input(0).dims();
    int64_t weights = 0;
    for (int i = cell_.inputs(); i < call.input_count(); ++i) weights += call.Input(i).size();
    return dims.size() == 3 && IsSerialRecurrence(call.context().machine, kTypeOf<float>,
                                                  dims[!(orders_[0] & kBatchFirst)], weights);
  }

  Route Explain(const Question&) const override {
    return Route::Own("a recurrent cell at each step");
  }

 private:
  // An input's shape, with rank 3.
  Dims Checked(int64_t input, const Dims& dims) const {
    const bool is_vector = input >= cell_.sequences + cell_.states;
    const bool fits = is_vector ? dims.size() <= 2 && Count(dims) == Channels(dims)
                                : dims.size() == (input < cell_.sequences ? 3u : 2u);
    MKL_REQUIRE(fits, "Input " + std::to_string(input) + " cannot have the shape " + Show(dims));
    return WithRank(dims, 3);
  }

  const Cell cell_;
  const Dims orders_, outputs_, output_orders_;
  const bool needs_steps_;  // TensorFlow cannot stack an empty list whose items have no known shape
  std::deque<WeightCache> caches_;
};

const OnLoad registration([] {
  Register<RecurrenceOp>(
      {"_MklRecurrence",
       {"sequences: num_sequences * T", "states: num_states * T", "vectors: num_vectors * T",
        "weights: num_weights * T"},
       {"last_states: num_states * T", "results: num_outputs * T"},
       {"num_sequences: int >= 1", "num_states: int >= 1", "num_vectors: int >= 0",
        "num_weights: int >= 0", "num_outputs: int >= 0", "sequence_orders: list(int)",
        "stable_weights: list(int)", "ops: list(string)", "operands: list(int)",
        "next_states: list(int)", "outputs: list(int)", "output_orders: list(int)",
        "needs_steps: bool = false"}});
});

}  // namespace
}  // namespace mkl
