// What runs an op, for `explain` and the tests.
#pragma once

#include <functional>
#include <optional>

#include "compute/plan.h"

namespace mkl {

// The shapes of a node's inputs, as far as they are known.
class KnownShapes {
 public:
  static constexpr int64_t kUnknown = -1;

  explicit KnownShapes(std::vector<std::optional<Dims>> shapes) : shapes_(std::move(shapes)) {}

  // Returns an input's shape, with `rank` unknown sizes if even its rank is not known.
  Dims Of(size_t input, size_t rank) const {
    return input < shapes_.size() && shapes_[input] ? *shapes_[input] : Dims(rank, kUnknown);
  }

 private:
  const std::vector<std::optional<Dims>> shapes_;
};

// Values for the sizes that are not known. An op is planned for each of many guesses, which lie
// on both sides of every threshold in the plans.
class Guess {
 public:
  static std::vector<Guess> All();

  // Each of these puts a value in place of each unknown size, and notes that it did.
  Dims Image(Dims dims, const Dims& filter, bool depthwise);
  Dims Filter(Dims dims, int64_t in_channels, bool depthwise);
  Dims Any(Dims dims);

  bool guessed_input() const { return guessed_input_; }
  bool guessed_filter() const { return guessed_filter_; }

 private:
  int64_t batch_ = 1, size_ = 1, window_ = 1, channels_ = 1, groups_ = 1;
  bool guessed_input_ = false, guessed_filter_ = false;
};

// The steps that run a node whose shapes are known.
struct Route {
  struct Step {
    bool onednn;
    std::string name;
  };
  std::vector<Step> steps;
  std::vector<Grid> rounds;  // of tasks, for the steps that have a plan
  std::vector<std::string> declined;

  static Route Own(const std::string& name) { return {{{false, name}}, {}, {}}; }
  static Route Own(const std::string& name, const Grid& grid) {
    return {{{false, name}}, {grid}, {}};
  }
  static Route OneDnn(const std::string& name) { return {{{true, name}}, {}, {}}; }
  static Route Of(const ConvPlan& plan);

  Route& Then(const Route& next);
  std::string Text() const;
};

// What an op is asked to plan for.
struct Question {
  const Machine& machine;
  const KnownShapes& shapes;
  Guess& guess;
};

}  // namespace mkl
