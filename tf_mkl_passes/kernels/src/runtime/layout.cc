#include "runtime/layout.h"

#include <algorithm>
#include <cstring>

namespace mkl {
namespace {

// Stored graphs hold the plain form of this as a constant, so it can never change.
struct Metadata {
  char magic[4];
  int32_t block;    // 0: plain, and the shape is the tensor's own
  int64_t dims[4];  // N, H, W, C
};
static_assert(sizeof(Metadata) == 40);
constexpr Metadata kPlain = {{'M', 'K', 'L', '1'}, 0, {}};

Dims Stored(const Dims& dims, int block) {
  if (block == 0) return dims;
  return {dims[0], DivUp(dims[3], block), dims[1], dims[2], block};
}

}  // namespace

Desc Describe(const Dims& dims, int block) {
  const Tag tag = block == 0 ? Tag::nhwc : block == 8 ? Tag::nChw8c : Tag::nChw16c;
  return Desc({dims[0], dims[3], dims[1], dims[2]}, kF32, tag);
}

Operand Operand::Plain(Tensor tensor) {
  Dims dims = tensor.dims();
  return {std::move(tensor), std::move(dims), 0};
}

Operand Operand::Allocate(const Dims& dims, int block) {
  return {Tensor::Floats(Stored(dims, block)), dims, block};
}

Operand Operand::In(int other_block) const {
  if (other_block == block) return *this;
  Operand result = Allocate(dims, other_block);
  if (Count(dims) > 0) {
    Reorder(Describe(dims, block), data(), Describe(dims, other_block), result.data());
  }
  return result;
}

void Operand::ClearPadding() const {
  if (block == 0 || dims[3] % block == 0) return;
  const int64_t used = dims[3] % block, blocks = DivUp(dims[3], block), pixels = dims[1] * dims[2];
  for (int64_t image = 0; image < dims[0]; ++image) {
    float* last = data() + ((image + 1) * blocks - 1) * pixels * block;
    for (int64_t p = 0; p < pixels; ++p) std::fill_n(last + p * block + used, block - used, 0.f);
  }
}

Operand Read(const Call& call, int index) {
  Tensor tensor = call.Input(index);
  const Tensor bytes = call.Input(call.input_count() / 2 + index);
  auto problem = [&](const std::string& what) {
    return "The layout metadata of input " + std::to_string(index) + " " + what;
  };
  Metadata metadata;
  MKL_REQUIRE(bytes.size() == sizeof metadata, problem("has the wrong size"));
  std::memcpy(&metadata, bytes.data<void>(), sizeof metadata);
  MKL_REQUIRE(std::memcmp(metadata.magic, kPlain.magic, sizeof kPlain.magic) == 0 &&
                  (metadata.block == 0 || metadata.block == 8 || metadata.block == 16),
              problem("is not valid"));
  if (metadata.block == 0) return Operand::Plain(std::move(tensor));
  Dims dims(metadata.dims, metadata.dims + 4);
  MKL_REQUIRE(Count(dims) >= 0 && Stored(dims, metadata.block) == tensor.dims(),
              problem("describes " + Show(dims) + ", but the buffer is " + Show(tensor.dims())));
  return {std::move(tensor), std::move(dims), metadata.block};
}

void Write(const Call& call, int index, const Operand& operand) {
  static const Tensor& plain = *new Tensor(Tensor::Bytes(&kPlain, sizeof kPlain));
  const int metadata_index = call.output_count() / 2 + index;
  call.SetOutput(index, operand.tensor);
  if (operand.block == 0) return call.SetOutput(metadata_index, plain);
  Metadata metadata = kPlain;
  metadata.block = operand.block;
  std::copy_n(operand.dims.begin(), 4, metadata.dims);
  call.SetOutput(metadata_index, Tensor::Bytes(&metadata, sizeof metadata));
}

}  // namespace mkl
