// The pool of buffers.
#include <set>
#include <utility>

#include "harness.h"

namespace mkl::test {
namespace {

// A training step holds more at once than may stay idle for good, and the next wants it all again.
template <typename>
void PoolKeepsAWholeStep(const Context&) {
#ifndef __SANITIZE_ADDRESS__  // under which nothing is pooled
  auto step = [] {
    std::vector<Buffer> held;
    for (int i = 0; i < 100; ++i) held.push_back(TakeBuffer(5 << 20));
    std::set<int64_t> marks;
    for (int64_t i = 0; i < 100; ++i) {
      marks.insert(std::exchange(*static_cast<int64_t*>(held[i].data), i + 1));
      ReturnBuffer(held[i]);
    }
    return marks;
  };
  step();
  const std::set<int64_t> marks = step();
  Expect(marks.size() == 100 && *marks.begin() == 1, "each buffer comes back as it was left");
#endif
}
MKL_TEST(PoolKeepsAWholeStep);

}  // namespace
}  // namespace mkl::test
