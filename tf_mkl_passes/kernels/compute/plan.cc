#include "compute/plan.h"

namespace mkl {
namespace {

// The work of fetching a weight from memory, and of transforming a value. Measured on AVX2.
constexpr int64_t kFetchWork = 9, kTransformWork = 20;

// A machine and an element type, with the caches counted in elements.
struct Budget {
  Budget(const Machine& machine, ElementType type)
      : tile(TileFor(machine.isa, type)),
        l1(machine.caches.l1 / type.bytes),
        l2(machine.caches.l2 / type.bytes),
        threads(machine.threads) {}

  // The part of a panel that is in use and the part being fetched leave most of L2 to the input.
  int64_t depth_block() const {
    constexpr int64_t kShallowest = 256;  // below this, reloading the sums shows
    return std::max(kShallowest, l2 / 8 / tile.panel);
  }

  const Tile tile;
  const int64_t l1, l2;
  const int threads;
};

// A task's rows should stay in L2 while its panels pass.
ProductPlan CutProduct(const Budget& b, const ProductShape& s) {
  const int64_t input_room = b.l2 / 4;
  // With few rows, the time goes to fetching the weights.
  const int64_t cell_work = s.depth * DivUp(kFetchWork, s.rows);
  const int64_t width = b.tile.panel * b.tile.PanelsAtATime(s.rows);
  Grid grid = {{s.rows, 1, b.tile.rows}, {s.columns, 1, width}, cell_work};
  // A thread whose share is a range of rows reads all of the weights, but mostly input that it
  // wrote itself.
  grid.by_rows = s.rows >= 15 * b.tile.rows * b.threads;
  const int64_t tallest = kMostBlockRows / b.tile.rows * b.tile.rows;
  if (grid.by_rows) {
    const int64_t worthwhile = DivUp(kWorthATask, s.depth * s.columns);
    const bool large_weights = s.depth * s.columns > 2 * input_room;
    const int64_t height = large_weights ? std::clamp(input_room / s.depth, tallest / 2, tallest)
                                         : std::clamp(worthwhile, 8 * b.tile.rows, tallest);
    grid.rows.parts = RoundUp(DivUp(s.rows, height), b.threads);
  } else {
    grid.rows.parts = DivUp(s.rows, tallest);
  }
  int64_t wanted = TasksWorth(grid.work(), b.threads == 1 ? 1 : kTasksPerThread * b.threads);
  if (wanted > b.threads) wanted -= wanted % b.threads;
  grid.columns.parts = std::min(DivUp(s.columns, width), DivUp(wanted, grid.rows.parts));
  return {Balanced(grid, b.tile, b.threads, tallest), b.depth_block()};
}

// The cheapest tiling for this window, if one beats the direct algorithm or `regardless` is set.
std::optional<TileMap> ChooseTiling(const ConvShape& s, bool regardless) {
  auto cost = [](double rows, double weights, double transformed) {
    return std::max<double>(rows, kFetchWork) * weights + kTransformWork * transformed;
  };
  std::optional<TileMap> best;
  double least = regardless ? 1e300 : 0.9 * cost(s.pixels(), s.depth() * s.out_channels, 0);
  for (int i = 0; i < kWinogradTilingCount; ++i) {
    const WinogradTiling& tiling = kWinogradTilings[i];
    if (tiling.window_h != s.y.window || tiling.window_w != s.x.window) continue;
    const TileMap map(i, s);
    const int64_t channels = RoundUp(s.in_channels, 16) + RoundUp(s.out_channels, 16);
    const double work =
        map.positions * cost(map.tiles, s.in_channels * s.out_channels, map.tiles * channels);
    if (work < least) least = work, best = map;
  }
  return best;
}

WinogradPlan CutWinograd(const Budget& b, const ConvShape& s, const TileMap& map) {
  WinogradPlan plan;
  plan.map = map;
  plan.depth_block = b.depth_block();
  auto transforms = [&](int64_t channels) {
    const int64_t work = map.positions * kTransformWork;
    const Grid grid = {SplitEvenly(map.tiles, channels * work, b.threads), {channels}, work};
    return Balanced(grid, b.tile, b.threads, map.tiles);
  };

  // Each block of tiles reads all of the weights, so larger weights want larger blocks.
  const bool large_weights = map.positions * s.in_channels * s.out_channels > 4 * b.l2;
  const int64_t tallest = (large_weights ? 10 : 4) * b.tile.rows;
  const int64_t blocks = DivUp(map.tiles, tallest), chunks = DivUp(s.out_channels, kWinogradChunk);
  Grid& grid = plan.products;
  grid = {{map.tiles, blocks}, {s.out_channels, 1, kWinogradChunk}, map.positions * s.in_channels};
  if (blocks < 2 * b.threads && chunks >= b.threads && b.threads > 1) {
    // Too few tiles to go round: share their transforms, and give each thread its own weights.
    plan.schedule = WinogradPlan::kByChannels;
    grid.columns.parts = chunks;
    grid.by_rows = false;
  } else {
    grid.rows.parts = std::min(RoundUp(blocks, b.threads), DivUp(map.tiles, 4));
  }
  if (!IsBalanced(grid, b.threads)) {
    plan.schedule = WinogradPlan::kByPositions;
    grid = {{map.tiles, blocks},
            {s.out_channels, chunks, kWinogradChunk},
            s.in_channels,
            map.positions,
            false};
    grid = Balanced(grid, b.tile, b.threads, tallest);
    plan.outputs = transforms(s.out_channels);
  }
  if (plan.schedule != WinogradPlan::kByTiles) plan.inputs = transforms(s.in_channels);
  return plan;
}

struct ConvRequest {
  const Budget& budget;
  const ConvShape& shape;
  Preference preference;
  bool weights_kept;
};

// Each of these fills in its part of the plan and returns null, or says why it declines.
const char* TryDepthwise(const ConvRequest& r, ConvPlan& plan) {
  const ConvShape& s = r.shape;
  if (s.groups == 1 || !s.depthwise()) return "a channel is not filtered alone into one channel";
  const int64_t rows = s.batch * s.y.out, work = 4 * kElementWork * s.x.out;
  const Grid grid = {
      SplitEvenly(rows, work * s.out_channels, r.budget.threads), {s.out_channels}, work};
  plan.depthwise = Balanced(grid, r.budget.tile, r.budget.threads, rows);
  return nullptr;
}

const char* TryWinograd(const ConvRequest& r, ConvPlan& plan) {
  constexpr int64_t kRepaysTransforming = 512;  // pixels
  const ConvShape& s = r.shape;
  const bool forced = r.preference == Preference::kWinograd;
  if (s.groups > 1) return "it has groups";
  if (s.y.stride * s.x.stride > 1) return "it is strided";
  const std::optional<TileMap> map = ChooseTiling(s, forced);
  if (!map) return ChooseTiling(s, true) ? "it would not be faster" : "no tiling has this window";
  if (r.preference == Preference::kDirect) return "the direct algorithm was asked for";
  if (!forced && !r.weights_kept && s.pixels() < kRepaysTransforming) {
    return "the filter would be transformed on each call, for few pixels";
  }
  plan.winograd = CutWinograd(r.budget, s, *map);
  return nullptr;
}

const char* TryTapByTap(const ConvRequest& r, ConvPlan& plan) {
  constexpr int64_t kRepaysAdding = 32;  // input channels
  constexpr double kMostInside = 0.6;
  const ConvShape& s = r.shape;
  if (s.groups > 1) return "it has groups";
  auto inside = [](const Axis& a) {
    double count = 0;
    for (int64_t tap = 0; tap < a.window; ++tap) count += Reach(a, tap).size();
    return count / (a.window * a.out);
  };
  const double share = inside(s.y) * inside(s.x);
  if (share > kMostInside) return "few taps fall in the padding";
  if (s.in_channels < kRepaysAdding) return "it has few input channels";
  const Budget& b = r.budget;
  const int64_t rows = s.batch * s.y.out, tallest = DivUp(kMostBlockRows, s.x.out);
  const Grid grid = {{rows, DivUp(rows, tallest)},
                     {s.out_channels, DivUp(s.out_channels, b.tile.panel), b.tile.panel},
                     1 + static_cast<int64_t>(share * s.depth() * s.x.out),
                     1,
                     false};
  plan.tap_by_tap = {Balanced(grid, b.tile, b.threads, tallest), b.depth_block()};
  return nullptr;
}

const char* TryDirect(const ConvRequest& r, ConvPlan& plan) {
  const ConvShape& s = r.shape;
  if (s.groups > 1) return "it has groups";
  plan.direct = CutProduct(r.budget, {s.pixels(), s.depth(), s.out_channels});
  if (s.y.in > 1) plan.direct.sum_length = kLongSums;
  return nullptr;
}

// The algorithms stand in order of preference. oneDNN takes what they all decline.
constexpr std::pair<Algorithm, decltype(&TryDirect)> kOwnConvolutions[] = {
    {Algorithm::kDepthwise, TryDepthwise},
    {Algorithm::kWinograd, TryWinograd},
    {Algorithm::kTapByTap, TryTapByTap},
    {Algorithm::kDirect, TryDirect},
};

}  // namespace

ProductPlan PlanProduct(const Machine& machine, ElementType type, const ProductShape& s) {
  return CutProduct({machine, type}, s);
}

DensePlan PlanDense(const Machine& machine, ElementType type, const ProductShape& s,
                    Preference preference) {
  if (preference == Preference::kOneDnn) return {Algorithm::kOneDnn, {}};
  return {Algorithm::kDense, PlanProduct(machine, type, s)};
}

// A task's rows stay in L2 while its panels pass. With few rows, each thread reads one long run of
// the weights.
Grid PlanBlockProduct(const Machine& machine, const ProductShape& s, int64_t row_bytes) {
  constexpr int64_t kUnit = 12;  // rows, which are whole tiles of any format
  const int64_t tallest =
      std::clamp(machine.caches.l2 / 2 / row_bytes / kUnit * kUnit, kUnit, kMostBlockRows);
  Grid grid = {{s.rows, DivUp(s.rows, tallest), kUnit},
               {s.columns, 1, kBlockColumns},
               s.depth * DivUp(kFetchWork, s.rows)};
  int64_t wanted =
      TasksWorth(grid.work(), machine.threads == 1 ? 1 : kTasksPerThread * machine.threads);
  if (wanted > machine.threads) wanted -= wanted % machine.threads;
  grid.columns.parts = std::min(DivUp(s.columns, kBlockColumns), DivUp(wanted, grid.rows.parts));
  return grid;
}

ConvPlan PlanConv(const Machine& machine, ElementType type, const ConvShape& s,
                  Preference preference, bool weights_kept) {
  const Budget budget(machine, type);
  ConvPlan plan = {Algorithm::kOneDnn, {}, {}, {}, {}};
  if (preference == Preference::kOneDnn) return plan;
  for (const auto& [algorithm, attempt] : kOwnConvolutions) {
    const char* reason = attempt({budget, s, preference, weights_kept}, plan);
    if (!reason) {
      plan.algorithm = algorithm;
      break;
    }
    plan.declined[static_cast<int>(algorithm)] = reason;
  }
  return plan;
}

Grid PlanNarrowWindows(const Machine& machine, const ConvShape& s) {
  const Budget b(machine, kTypeOf<float>);
  const int64_t rows = s.batch * s.y.out, work = kElementWork * s.x.out;
  const Grid grid = {SplitEvenly(rows, work * s.out_channels, b.threads), {s.out_channels}, work};
  return Balanced(grid, b.tile, b.threads, rows);
}

NarrowPlan PlanNarrow(const Machine& machine, Element element, const ConvShape& s,
                      Preference preference) {
  // A group of terms costs what one float does, and the epilogue about this many more.
  constexpr int64_t kEpilogueWork = 6;
  const Budget b(machine, kTypeOf<float>);
  if (s.groups > 1) return {Algorithm::kNarrowDepthwise, PlanNarrowWindows(machine, s)};
  const int64_t groups =
      s.y.window * s.x.window * DivUp(s.in_channels * BytesOf(element), kGroupBytes);
  // Without VNNI, oneDNN's sums of bytes saturate. With AMX, it must repay a pass over its sums.
  constexpr int64_t kAmxRows = 32, kAmxGroups = 64;
  const Extensions has = machine.extensions;
  const bool can = element == Element::kByte ? has.vnni : machine.isa == Isa::kAvx512;
  const bool gains = has.amx && s.pixels() >= kAmxRows && groups >= kAmxGroups;
  if (can && (preference == Preference::kOneDnn || (gains && preference != Preference::kDirect))) {
    return {Algorithm::kOneDnn, {}};
  }
  return {element == Element::kByte ? Algorithm::kByteProduct : Algorithm::kBfloatProduct,
          CutProduct(b, {s.pixels(), groups + kEpilogueWork, s.out_channels}).grid};
}

std::optional<ConvPlan> PlanWidened(const Machine& machine, const ConvShape& s,
                                    Preference preference) {
  // Measured on Zen 5. Fewer tiles do not repay fetching weights of eight times the size.
  constexpr int64_t kFewestTiles = 32;
  constexpr double kLeastFilled = 0.85;
  if (machine.extensions.amx || s.pointwise()) return {};
  // The narrow transforms take only tiles of neighbouring pixels.
  if (s.y.dilation * s.x.dilation > 1) preference = Preference::kDirect;
  const ConvPlan plan = PlanConv(machine, kTypeOf<float>, s, preference, true);
  if (plan.algorithm == Algorithm::kTapByTap) return plan;
  const TileMap& map = plan.winograd.map;
  if (plan.algorithm != Algorithm::kWinograd || map.index != kBfloatTiling) return {};
  const double filled = double(s.pixels()) / (map.tiles * map.tiling.out_h * map.tiling.out_w);
  if (preference == Preference::kWinograd || (map.tiles >= kFewestTiles && filled >= kLeastFilled))
    return plan;
  return {};
}

Dot DotFor(const Machine& machine, Element element, bool weights_suit_pairs) {
  if (element == Element::kBfloat)
    return machine.extensions.bfloat16 ? Dot::kBfloat : Dot::kWidened;
  return machine.extensions.vnni ? Dot::kVnni : weights_suit_pairs ? Dot::kPairs : Dot::kSingles;
}

std::optional<RowByRowPlan> PlanRowByRow(const Machine& machine, ElementType type,
                                         const std::vector<ConvShape>& stages) {
  const Budget b(machine, type);
  const size_t middle = stages[0].pointwise(), after = stages.size() - middle - 1;
  const ConvShape& s = stages[middle];
  if (!s.depthwise() || after > 1 || (after && !stages.back().pointwise())) return {};
  if (Count(stages[0].input()) == 0 || s.pixels() == 0) return {};
  // Tensors that fit in L2 gain nothing, and short rows make poor matrix products.
  if (Count(s.input()) < b.l2 / 4 * b.threads || s.x.in < 4 * b.tile.rows) return {};

  // Each task expands again the rows that it shares with the one before, so tasks are tall.
  const int64_t rows = s.batch * s.y.out, span = (s.y.window - 1) * s.y.dilation + 1;
  const int64_t each =
      std::clamp<int64_t>(rows * s.y.stride / (b.threads * 6 * span), 1, kTasksPerThread);
  int64_t row_work = 0;
  for (const ConvShape& stage : stages) {
    row_work += stage.pixels() / rows * stage.depth() * stage.out_channels;
  }
  const Grid grid = {{rows, std::min(rows, b.threads * each)}, {1}, row_work};
  if (!IsBalanced(grid, b.threads)) return {};
  return RowByRowPlan{middle, grid, 10 * b.tile.rows, b.depth_block()};
}

AttentionPlan PlanAttention(const Machine& machine, ElementType type, const AttentionShape& s) {
  // Threads can share out a head's rows, but each then packs its keys and values, which takes as
  // long as about this many rows.
  constexpr int64_t kPackingRows = 12;
  const Budget b(machine, type);
  Grid grid = {{s.rows}, {1}, s.keys * (s.depth + s.width + kElementWork), s.batch * s.heads};
  const int64_t busy = TasksWorth(grid.work(), b.threads);
  auto duration = [&](int64_t parts) {
    return DivUp(grid.layers * parts, busy) * (DivUp(s.rows, parts) + kPackingRows);
  };
  const int64_t fewest = DivUp(grid.layers, busy);
  for (int64_t rounds = fewest; rounds < fewest + kTasksPerThread; ++rounds) {
    const int64_t parts = std::min(s.rows, rounds * busy / grid.layers);
    if (duration(parts) < duration(grid.rows.parts)) grid.rows.parts = parts;
  }
  return {grid, 8 * b.tile.rows, b.depth_block()};
}

RecurrencePlan PlanRecurrence(const Machine& machine, ElementType type, int64_t batch,
                              int64_t steps, int64_t weights) {
  const Budget b(machine, type);
  // A thread that has few rows waits for the weights, unless its L2 holds them all.
  const bool is_starved = batch < b.threads * (weights > b.l2 / 2 ? b.tile.rows : 1);
  const int64_t parts = std::min<int64_t>(b.threads, weights / (kWorthATask / 4));
  Grid grid = {{batch}, {1}, steps * weights};
  if (is_starved && parts > 1 && (batch < parts || weights > b.l2 / 2)) {
    return {grid, parts, b.depth_block()};
  }
  const int64_t busy = TasksWorth(grid.work(), b.threads);
  grid.rows.parts = std::min(batch, RoundUp(DivUp(batch, 4 * b.tile.rows), busy));
  return {grid, 1, b.depth_block()};
}

bool IsSerialRecurrence(const Machine& machine, ElementType type, int64_t batch, int64_t weights) {
  return batch == 1 && machine.threads > 1 && weights <= Budget(machine, type).l2 / 2;
}

Split PlanMoments(const Machine& machine, ElementType type, int64_t pixels, int64_t channels) {
  constexpr int64_t kFewest = 32, kMost = 512;  // more would cost accuracy
  const int64_t each = std::clamp(Budget(machine, type).l1 / 2 / channels, kFewest, kMost);
  return {pixels, DivUp(pixels, each)};
}

FilterGradientPlan PlanFilterGradient(const Machine& machine, ElementType type,
                                      const ConvShape& s) {
  const Budget b(machine, type);
  if (s.groups > 1) {
    const int64_t rows = s.batch * s.y.out;
    return {{{rows, std::min<int64_t>(rows, 4 * b.threads)}, {s.in_channels}, s.x.out * s.depth()}};
  }
  // Panels are all as wide, and as narrow as their number allows.
  const int64_t vectors = DivUp(s.out_channels, b.tile.width);
  const int64_t panels = DivUp(vectors, b.tile.vectors);
  const int64_t width = DivUp(vectors, panels) * b.tile.width;
  // A task's panels of one block of pixels stay in L2. So should its sums, or else threads split
  // the columns, and there are no partial sums to add up.
  const int64_t room = b.l2 / 4, most_panels = std::max<int64_t>(1, room / (kBlockPixels * width));
  const bool by_columns = s.depth() * s.out_channels > room && vectors >= 8 * b.threads;
  const int64_t wanted = b.threads > 1 ? 2 * b.threads : 1;
  const int64_t parts = by_columns ? 1 : std::min(wanted, DivUp(s.pixels(), 4 * kBlockPixels));
  const int64_t groups = std::clamp(DivUp(wanted, parts), DivUp(panels, most_panels), panels);
  return {{{s.pixels(), parts, kBlockPixels}, {s.out_channels, groups, width}, s.depth()}};
}

Split PlanFormula(const Machine& machine, ElementType type, int64_t length, int64_t period) {
  // About this many values are alive at a time, and should stay in L1.
  constexpr int64_t kLiveValues = 16, kBlocksWorthATask = 32;
  const Budget b(machine, type);
  const int64_t block = RoundUp(std::max(b.l1 / kLiveValues, 8 * b.tile.width), period);
  const int64_t tasks = DivUp(DivUp(length, block), kBlocksWorthATask);
  return {length, std::min(tasks, kTasksPerThread * b.threads), block};
}

}  // namespace mkl
