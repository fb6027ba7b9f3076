#include "compute/streaming.h"

#include <optional>

namespace mkl {
namespace {

template <typename T>
class Streamer {
  using I = ArithmeticStep<T>;
  using Side = typename BinaryRows<T>::Side;

 public:
  Streamer(const Context& context, const Formula& formula, const std::vector<Value<T>>& values,
           const Split& plan, T* sums)
      : kernels_(context.kernels<T>()),
        formula_(formula),
        values_(values),
        length_(plan.size),
        block_(plan.unit),
        sums_(sums),
        scratch_(context.Scratch<T>(values.size() * block_)),
        places_(values.size()),
        last_uses_(values.size()) {
    for (int64_t i = formula.inputs(); i < formula.values(); ++i) {
      if (!IsLong(i)) continue;
      steps_.push_back(i);
      last_uses_[formula.StepOf(i).x] = last_uses_[formula.StepOf(i).y] = i;
    }
    if (sums) last_uses_.back() = formula.values();
    PlaceValues();
    for (size_t i = 0; i < steps_.size(); ++i) Compile(i);
  }

  void Run(Range range) {
    const int64_t group = kArithmeticVectors * kernels_.tile.width;
    for (int64_t at = range.begin; at < range.end; at += block_) {
      const int64_t count = std::min(block_, range.end - at), whole = count / group * group;
      for (int64_t i : expanded_) values_[i].expand({at, at + count}, places_[i].data);
      for (size_t i = 0; i < code_.size(); ++i) code_[i].operand = places_[operands_[i]].At(at);
      int64_t ahead = at + block_;
      for (const auto& [code, step] : parts_) {
        if (parts_.size() > 1) Fetch(ahead, std::min(range.end, at + 2 * block_));
        if (code.size() > 0) {
          kernels_.arithmetic(code_.data() + code.begin, code_.data() + code.end, whole);
        } else if (whole > 0) {
          Apply(step, at, {0, whole});
        }
      }
      for (size_t i = 0; whole < count && i < steps_.size(); ++i)
        Apply(steps_[i], at, {whole, count});
      if (!sums_) continue;
      kernels_.binary({BinaryKind::kAdd,
                       {sums_, 0, false},
                       SideOf(values_.size() - 1, at, 0),
                       sums_,
                       1,
                       count});
    }
  }

 private:
  struct Place {
    T* data = nullptr;
    bool advances = false;  // or else each block finds the value at `data`
    bool is_number = false;

    T* At(int64_t element) const { return advances ? data + element : data; }
  };
  // Some instructions, or if there are none, one step that has a loop of its own.
  struct Part {
    Range code;
    int64_t step;
  };

  bool IsLong(int64_t value) const { return values_[value].size == length_; }

  // A step takes over the scratch memory of one whose result is no longer needed.
  void PlaceValues() {
    std::vector<T*> free;
    for (int64_t i = 0; i < formula_.values(); ++i) {
      const Value<T>& value = values_[i];
      Place& place = places_[i] = {scratch_ + i * block_};
      if (!IsLong(i)) {
        if (last_uses_[i]) Repeat(i);
      } else if (i < formula_.inputs()) {
        if (value.expand) expanded_.push_back(i);
        if (!value.expand) place = {const_cast<T*>(value.data), true};
      } else {
        const auto& [op, x, y] = formula_.StepOf(i);
        auto ends = [&](int64_t j) {
          return j >= formula_.inputs() && IsLong(j) && !places_[j].advances && last_uses_[j] == i;
        };
        if (ends(x)) free.push_back(places_[x].data);
        if (ends(y) && y != x) free.push_back(places_[y].data);
        if (value.destination) place = {value.destination, true};
        if (!value.destination && !free.empty()) place.data = free.back(), free.pop_back();
      }
      const bool is_new = std::find(streams_.begin(), streams_.end(), place.data) == streams_.end();
      if (place.advances && is_new) streams_.push_back(place.data);
    }
  }

  // A block is a whole number of rows, so a short value looks the same in each.
  void Repeat(int64_t i) {
    const Value<T>& value = values_[i];
    auto needs_row = [&](int64_t step) {
      return formula_.StepOf(step).x == i &&
             !std::holds_alternative<BinaryKind>(formula_.StepOf(step).op);
    };
    if (value.size == 1 && std::none_of(steps_.begin(), steps_.end(), needs_row)) {
      places_[i] = {const_cast<T*>(value.data), false, true};
      return;
    }
    for (int64_t j = 0; j < block_; j += value.size) {
      std::copy_n(value.data, value.size, places_[i].data + j);
    }
  }

  // The instruction for a step, if the registers hold its first operand, or else its second.
  static std::optional<typename I::Kind> KindOf(const Formula::Step& step, bool holds_first) {
    if (const auto* kind = std::get_if<BinaryKind>(&step.op)) {
      if (*kind == BinaryKind::kAdd) return I::kAdd;
      if (*kind == BinaryKind::kMul) return step.x == step.y ? I::kSquare : I::kMultiply;
      if (*kind == BinaryKind::kSub) return holds_first ? I::kSubtract : I::kSubtractFrom;
      if (*kind == BinaryKind::kDiv) return holds_first ? I::kDivide : I::kDivideInto;
    } else if (const auto* kind = std::get_if<UnaryKind>(&step.op)) {
      if (*kind == UnaryKind::kNeg) return I::kNegate;
      if (*kind == UnaryKind::kSqrt) return I::kRoot;
    } else if (std::get<Activation>(step.op).kind == Activation::kRelu) {
      return I::kRectify;
    }
    return {};
  }

  // Whether the next step reads this one's result from the registers, and nothing else reads it.
  bool StaysInRegisters(size_t index) const {
    const int64_t i = steps_[index];
    if (values_[i].destination || index + 1 == steps_.size() || last_uses_[i] != steps_[index + 1])
      return false;
    const Formula::Step& next = formula_.StepOf(steps_[index + 1]);
    const auto kind = KindOf(next, true);
    const bool has_two_operands = std::holds_alternative<BinaryKind>(next.op) && kind != I::kSquare;
    return kind && !(has_two_operands && next.x == next.y);
  }

  void Compile(size_t index) {
    const int64_t i = steps_[index], here = code_.size();
    const Formula::Step& step = formula_.StepOf(i);
    if (!KindOf(step, true)) return parts_.push_back({{here, here}, i});
    const bool continues = !parts_.empty() && parts_.back().code.size() > 0;
    if (!continues) parts_.push_back({{here, here}, i});
    auto emit = [&](typename I::Kind kind, int64_t operand) {
      code_.push_back({kind, places_[operand].is_number, nullptr});
      operands_.push_back(operand);
    };
    const int64_t held = continues ? steps_[index - 1] : -1;
    const bool holds_first = held != step.y || step.x == step.y;
    if (holds_first && held != step.x) emit(I::kLoad, step.x);
    emit(*KindOf(step, holds_first), holds_first ? step.y : step.x);
    if (!StaysInRegisters(index)) emit(I::kStore, i);
    parts_.back().code.end = code_.size();
  }

  // Few of the parts touch memory, so each fetches a share of the next block.
  void Fetch(int64_t& next, int64_t end) const {
    constexpr int64_t kLine = kCacheLine / sizeof(T);
    for (end = std::min<int64_t>(end, next + DivUp(block_, parts_.size())); next < end;
         next += kLine) {
      for (const T* stream : streams_) __builtin_prefetch(stream + next);
    }
  }

  Side SideOf(int64_t value, int64_t at, int64_t skipped) const {
    const Place& place = places_[value];
    return {place.At(at) + (place.is_number ? 0 : skipped), 0, place.is_number};
  }

  void Apply(int64_t i, int64_t at, Range part) const {
    const auto& [op, x, y] = formula_.StepOf(i);
    mkl::Apply(kernels_, op, SideOf(x, at, part.begin), SideOf(y, at, part.begin),
               places_[i].At(at) + part.begin, part.size());
  }

  const Kernels<T>& kernels_;
  const Formula& formula_;
  const std::vector<Value<T>>& values_;
  const int64_t length_, block_;
  T *const sums_, *const scratch_;
  std::vector<Place> places_;
  Dims last_uses_, steps_, expanded_;
  std::vector<const T*> streams_;
  std::vector<Part> parts_;
  std::vector<I> code_;
  Dims operands_;  // the value that each instruction reads or writes
};

}  // namespace

template <typename T>
void Stream(const Context& context, const Formula& formula, const std::vector<Value<T>>& values,
            const Split& plan, Range range, T* sums) {
  Streamer<T>(context, formula, values, plan, sums).Run(range);
}

#define MKL_INSTANTIATE(T) template decltype(Stream<T>) Stream<T>;
MKL_EACH_ELEMENT(MKL_INSTANTIATE)

}  // namespace mkl
