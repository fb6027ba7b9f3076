// The element type of a tensor, which is part of its layout.
#pragma once

#include "ops/op.h"
#include "simd/narrow.h"

namespace mkl {

// float32, bfloat16, or bytes with a scale and a zero point for each channel. A narrow one is held
// as the metadata tensor that says so, which its kernel makes once and hands on in each call.
class ElementFormat {
 public:
  // Appends the attributes <prefix>type, <prefix>steps, <prefix>zeros and <prefix>widens.
  static OpDefinition Declare(const std::string& prefix, OpDefinition definition);

  ElementFormat() = default;
  // With `is_dynamic`, bytes may lack scales, and their zero points may be any numbers.
  explicit ElementFormat(const Attributes& prefixed, bool is_dynamic = false);
  // Bytes with these scales, which are above zero, and no zero points.
  explicit ElementFormat(const std::vector<float>& scales) { Assemble(Element::kByte, scales, {}); }
  // Returns nothing unless the tensor is valid metadata of an int8 or bfloat16 tensor.
  static std::optional<ElementFormat> Parse(const Tensor& metadata);

  explicit operator bool() const { return bool(metadata_); }  // whether it is narrow
  bool operator==(const ElementFormat& other) const;
  const Tensor& metadata() const { return metadata_; }
  Element element() const { return metadata_ ? Element(header().element) : Element::kFloat; }
  int64_t channels() const { return header().channels; }
  int64_t hash() const;

  // Whether an image that does not fit in the bytes stays float32. Otherwise it is clipped, as a
  // fake-quant op means it to be. Only the kernel that writes the tensor knows this.
  bool widens() const { return widens_; }
  // Applies the format to a tensor of this many channels. Throws if it has scales for another
  // number.
  ElementFormat For(int64_t channels) const;
  // The floats that a pixel's storage takes.
  int64_t Words(int64_t channels) const {
    return DivUp(channels * BytesOf(element()), sizeof(float));
  }
  TypedMatrix View(void* data, int64_t channels) const;

 private:
  // Stored graphs pass this between kernels, but never hold it. The scales, their inverses and the
  // zero points follow, as far as it has them.
  struct Header {
    char magic[4];
    int32_t element, reserved, vectors;
    int64_t channels;
    int64_t unused[5];  // keeps the vectors aligned
  };
  const Header& header() const { return *metadata_.data<Header>(); }
  void Assemble(Element, const std::vector<float>& scales, const std::vector<float>& zero_points);

  Tensor metadata_;
  bool widens_ = false;
};

}  // namespace mkl
