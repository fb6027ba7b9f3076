// A node's attributes, and the sources that they come from.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/dims.h"
#include "tensorflow/c/kernels.h"

namespace mkl {

// Each method throws BadInput if there is no such attribute.
class AttributeSource {
 public:
  virtual bool Bool(const std::string& name) const = 0;
  virtual int64_t Int(const std::string& name) const = 0;
  virtual float Float(const std::string& name) const = 0;
  virtual std::string String(const std::string& name) const = 0;
  virtual std::vector<std::string> Strings(const std::string& name) const = 0;
  virtual Dims Ints(const std::string& name) const = 0;
  virtual std::vector<float> Floats(const std::string& name) const = 0;
  // A list of types, as the numbers of TF_DataType.
  virtual Dims Types(const std::string& name) const { return Ints(name); }

 protected:
  ~AttributeSource() = default;
};

class NodeAttributes final : public AttributeSource {
 public:
  explicit NodeAttributes(TF_OpKernelConstruction* context) : context_(context) {}
  bool Bool(const std::string& name) const override;
  int64_t Int(const std::string& name) const override;
  float Float(const std::string& name) const override;
  std::string String(const std::string& name) const override;
  std::vector<std::string> Strings(const std::string& name) const override;
  Dims Ints(const std::string& name) const override;
  std::vector<float> Floats(const std::string& name) const override;
  Dims Types(const std::string& name) const override;

 private:
  TF_OpKernelConstruction* context_;
};

// Holds each attribute as a list. A single value is a list of one.
class ListAttributes : public AttributeSource {
 public:
  bool Bool(const std::string& name) const override { return Int(name); }
  int64_t Int(const std::string& name) const override { return Only(Ints(name), name); }
  float Float(const std::string& name) const override { return Only(Floats(name), name); }
  std::string String(const std::string& name) const override { return Only(Strings(name), name); }

 protected:
  ~ListAttributes() = default;

 private:
  template <typename List>
  static typename List::value_type Only(const List& items, const std::string& name) {
    MKL_REQUIRE(items.size() == 1, "The attribute " + name + " must have one value");
    return items[0];
  }
};

// From pairs of a name and a value. A list has a pair for each item. A float is given by its bits,
// as an integer, since parsing one depends on the host's locale.
class TextAttributes final : public ListAttributes {
 public:
  explicit TextAttributes(const std::vector<std::string>& pairs);
  std::vector<std::string> Strings(const std::string& name) const override;
  Dims Ints(const std::string& name) const override;
  std::vector<float> Floats(const std::string& name) const override;

 private:
  std::map<std::string, std::vector<std::string>> items_;
};

// Throws BadInput unless the text is a whole number.
int64_t ParseInteger(std::string_view text);

// The attributes that a kernel is constructed from.
class Attributes {
 public:
  explicit Attributes(const AttributeSource& source, std::string prefix = "")
      : source_(source), prefix_(std::move(prefix)) {}
  // The attributes whose names start with `prefix`, by the rest of their names.
  Attributes Prefixed(const std::string& prefix) const {
    return Attributes(source_, prefix_ + prefix);
  }
  bool Bool(const char* name) const { return source_.Bool(prefix_ + name); }
  int64_t Int(const char* name) const { return source_.Int(prefix_ + name); }
  float Float(const char* name) const { return source_.Float(prefix_ + name); }
  std::string String(const char* name) const { return source_.String(prefix_ + name); }
  std::vector<std::string> Strings(const char* name) const {
    return source_.Strings(prefix_ + name);
  }
  std::vector<float> Floats(const char* name) const { return source_.Floats(prefix_ + name); }
  Dims Ints(const char* name) const { return source_.Ints(prefix_ + name); }
  Dims Types(const char* name) const { return source_.Types(prefix_ + name); }
  // This reads an attribute that is given as text, and may be left out.
  int64_t IntOr(const char* name, int64_t absent) const {
    return Ints(name).empty() ? absent : Int(name);
  }
  // Exactly `count` integers, none below `least`.
  Dims Ints(const char* name, size_t count, int64_t least) const;

 private:
  const AttributeSource& source_;
  const std::string prefix_;
};

}  // namespace mkl
