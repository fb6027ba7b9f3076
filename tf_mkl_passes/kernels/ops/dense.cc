#include "ops/dense.h"

namespace mkl {
namespace {

// The attributes of one layer of an op that has a list for each.
class LayerAttributes final : public ListAttributes {
 public:
  LayerAttributes(const Attributes& lists, size_t layer, size_t first_arg)
      : lists_(lists), layer_(layer), first_arg_(first_arg) {}

  Dims Ints(const std::string& name) const override {
    return Part(lists_.Ints(name == "num_args" ? "layer_args" : name.c_str()), layer_, 1);
  }

  std::vector<float> Floats(const std::string& name) const override {
    return Part(lists_.Floats(name.c_str()), layer_, 1);
  }

  std::vector<std::string> Strings(const std::string& name) const override {
    const std::vector<std::string> all = lists_.Strings(name.c_str());
    return name == "fused_ops" ? Part(all, first_arg_, Int("num_args")) : Part(all, layer_, 1);
  }

 private:
  template <typename List>
  static List Part(const List& list, size_t first, size_t count) {
    MKL_REQUIRE(first + count <= list.size(), "An attribute has too few items for the layers");
    return {list.begin() + first, list.begin() + first + count};
  }

  const Attributes& lists_;
  const size_t layer_, first_arg_;
};

}  // namespace

OpDefinition DenseLayerSpecs::Declare(OpDefinition definition) {
  definition.attributes.insert(
      definition.attributes.end(),
      {"Tweights: {float, int8} = DT_FLOAT", "layers: int >= 1", "num_args: int >= 0",
       "layer_args: list(int)", "fused_ops: list(string)", "activation: list(string)",
       "alpha: list(float)", "transpose_b: list(int)", "stable_weights: list(int)",
       "algorithm: list(string)", "largest_shift: list(float)"});
  return definition;
}

DenseLayerSpecs::DenseLayerSpecs(const Attributes& attributes, int inputs) {
  const int count = attributes.Int("layers");
  for (int64_t own_args : attributes.Ints("layer_args", count, 0)) {
    const int layer = layers.size();
    sources_.push_back(std::make_shared<LayerAttributes>(attributes, layer, args));
    layers.push_back(
        {Attributes(*sources_.back()), layer % inputs, inputs + layer, inputs + count + args});
    MKL_REQUIRE(own_args <= attributes.Int("num_args") - args, "num_args is too small");
    args += own_args;
  }
}

}  // namespace mkl
