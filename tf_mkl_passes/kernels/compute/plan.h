// What to run, and in which pieces. Each function here is pure: it reads nothing but its
// arguments, so it can plan for any machine. Shapes must not be empty.
#pragma once

#include <array>
#include <optional>

#include "compute/algorithms.h"
#include "compute/shapes.h"
#include "compute/tasks.h"
#include "simd/narrow.h"

namespace mkl {

// The algorithm that the node's attributes ask for.
enum class Preference { kAuto, kDirect, kWinograd, kOneDnn };

// No task of a ProductPlan has more rows.
constexpr int64_t kMostBlockRows = 144;

struct ProductPlan {
  Grid grid;
  int64_t depth_block = 0, sum_length = kShortSums;
};
ProductPlan PlanProduct(const Machine&, ElementType, const ProductShape&);

struct DensePlan {
  Algorithm algorithm;
  ProductPlan product;  // for kDense
};
DensePlan PlanDense(const Machine&, ElementType, const ProductShape&, Preference);

// For weights in blocks. A row of the input takes `row_bytes` once it is prepared.
Grid PlanBlockProduct(const Machine&, const ProductShape&, int64_t row_bytes);

// Output channels whose transformed weights are stored together: whole panels, on any machine.
constexpr int64_t kWinogradChunk = 64;

// Rows are tiles and columns are channels. The less work there is for each thread, the more of
// the three steps are rounds of their own.
struct WinogradPlan {
  enum Schedule {
    kByTiles,      // a task of `products` does all three for its tiles
    kByChannels,   // `inputs`, then a task of `products` also transforms its results back
    kByPositions,  // `inputs`, `products` with a layer for each position, then `outputs`
  };
  TileMap map;
  Schedule schedule = kByTiles;
  Grid inputs, products, outputs;
  int64_t depth_block = 0;
};

struct ConvPlan {
  Algorithm algorithm;
  ProductPlan direct;
  ProductPlan tap_by_tap;  // its rows are those of the output
  WinogradPlan winograd;
  Grid depthwise;  // rows of the output, and channels
  // For each Algorithm that is preferred to the chosen one, this says why it declined.
  std::array<const char*, kAlgorithmCount> declined = {};
};
// `weights_kept` is whether a packed form of them outlasts the call.
ConvPlan PlanConv(const Machine&, ElementType, const ConvShape&, Preference, bool weights_kept);

// The plan for an int8 or bfloat16 convolution that is ungrouped or depthwise.
struct NarrowPlan {
  Algorithm algorithm;
  Grid grid;  // the output's pixels, or its rows if it is depthwise, and its channels
};
NarrowPlan PlanNarrow(const Machine&, Element, const ConvShape&, Preference);
// A plan in float32 for an ungrouped convolution of bfloat16, if that saves more multiplications
// than the narrow product would make up for.
std::optional<ConvPlan> PlanWidened(const Machine&, const ConvShape&, Preference);
// Cuts a depthwise convolution or an average pool into tasks.
Grid PlanNarrowWindows(const Machine&, const ConvShape&);

Dot DotFor(const Machine&, Element, bool weights_suit_pairs);

struct RowByRowPlan {
  size_t middle;         // which stage is the depthwise one
  Grid grid;             // of the output's rows, as one column
  int64_t block_pixels;  // of a row, in each matrix product
  int64_t depth_block;
};
// None unless the stages are a depthwise convolution and 1x1 ones around it that gain by this.
// They may be empty.
std::optional<RowByRowPlan> PlanRowByRow(const Machine&, ElementType,
                                         const std::vector<ConvShape>& stages);

struct AttentionPlan {
  Grid grid;           // a layer for each batch and head, and its rows as one column
  int64_t block_rows;  // whose scores exist at a time
  int64_t depth_block;
};
AttentionPlan PlanAttention(const Machine&, ElementType, const AttentionShape&);

struct RecurrencePlan {
  // Each task takes its rows of the batch through all the steps. With a single task, the threads
  // may share out the columns of each product instead.
  Grid grid;
  int64_t product_parts, depth_block;
};
// `weights` is the number of them that a step multiplies by.
RecurrencePlan PlanRecurrence(const Machine&, ElementType, int64_t batch, int64_t steps,
                              int64_t weights);

// Whether two such loops are quicker with a thread each than one after the other.
bool IsSerialRecurrence(const Machine&, ElementType, int64_t batch, int64_t weights);

// The pixels of one image, in parts whose moments are taken while they are in the cache.
Split PlanMoments(const Machine&, ElementType, int64_t pixels, int64_t channels);

// The pixels that a filter's gradient takes at a time.
constexpr int64_t kBlockPixels = 128;

struct FilterGradientPlan {
  // Each range of rows has sums of its own. Ungrouped, rows are pixels and the unit of the columns
  // is the width of a panel. Depthwise, they are rows of the output.
  Grid grid;
};
FilterGradientPlan PlanFilterGradient(const Machine&, ElementType, const ConvShape&);

// `length` elements in tasks, whose unit is the block that goes through all steps of a formula at
// a time. That is a multiple of `period`.
Split PlanFormula(const Machine&, ElementType, int64_t length, int64_t period);

}  // namespace mkl
