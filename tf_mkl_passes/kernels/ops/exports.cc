#include "ops/exports.h"

#include <map>

#include "compute/block_weights.h"
#include "compute/narrow_weights.h"
#include "onednn/library.h"
#include "onednn/loading.h"
#include "ops/clock.h"
#include "ops/machine.h"
#include "ops/op.h"
#include "ops/stored_node.h"
#include "ops/weight_cache.h"
#include "tf_private/buffer_info.h"

namespace mkl {
namespace {

std::vector<std::string> UpToNull(const char* const* texts) {
  std::vector<std::string> all;
  for (; *texts; ++texts) all.push_back(*texts);
  return all;
}

// Each shape is its rank, or -1, and then its sizes.
KnownShapes ReadShapes(const int64_t* numbers, int64_t count) {
  std::vector<std::optional<Dims>> shapes(count);
  for (std::optional<Dims>& shape : shapes) {
    const int64_t rank = *numbers++;
    if (rank < 0) continue;
    shape.emplace(numbers, numbers + rank);
    numbers += rank;
  }
  return KnownShapes(std::move(shapes));
}

// An answer is lines of a key, a tab and a value.
std::string Line(const std::string& key, const std::string& value) {
  return key + "\t" + value + "\n";
}

std::string WorkOfEachTask(const Grid& grid) {
  std::string text;
  for (int64_t i = 0; i < grid.tasks(); ++i) {
    const Grid::Task task = grid[i];
    text += std::to_string(Count({task.rows.size(), task.columns.size(), grid.cell_work})) + " ";
  }
  return text;
}

std::string Answer(const Kernel& kernel, const Machine& machine, const KnownShapes& shapes,
                   bool with_tasks) {
  std::vector<std::string> seen;
  std::string answer;
  bool input = false, filter = false;
  for (Guess guess : Guess::All()) {
    Route route;
    try {
      route = kernel.Explain({machine, shapes, guess});
    } catch (const BadInput&) {
      if (!guess.guessed_input() && !guess.guessed_filter()) throw;
    }
    input |= guess.guessed_input(), filter |= guess.guessed_filter();
    const std::string text = route.Text();
    if (!text.empty() && std::find(seen.begin(), seen.end(), text) == seen.end()) {
      answer += Line("route", seen.emplace_back(text));
      for (const Route::Step& step : route.steps) answer += Line("onednn", step.onednn ? "1" : "0");
    }
    if (input || filter) continue;
    for (const std::string& reason : route.declined) answer += Line("declined", reason);
    for (const Grid& grid : route.rounds) {
      if (with_tasks) answer += Line("round", WorkOfEachTask(grid));
    }
    break;
  }
  MKL_REQUIRE(!seen.empty(), "The known sizes of the inputs do not fit each other");
  return answer + (input ? Line("unknown", "input") : "") +
         (filter ? Line("unknown", "filter") : "");
}

// The text is good until this thread calls again.
template <typename Body>
const char* Reply(const Body& body) noexcept {
  thread_local std::string text;
  try {
    try {
      text = body();
    } catch (const BadInput& error) {
      text = Line("error", error.what());
    }
    return text.c_str();
  } catch (const std::exception&) {
    return "error\tOut of memory\n";
  }
}

const char* tf_mkl_onednn_version() { return onednn::Version(); }
const char* tf_mkl_onednn_path() { return onednn::Path().c_str(); }

bool tf_mkl_sees_ownership() { return tf_private::HasKnownLayout(); }

int tf_mkl_vector_width() { return TileFor(onednn::EffectiveIsa(), kTypeOf<float>).width; }

int64_t tf_mkl_packings() { return WeightCache::Packings(); }
int64_t tf_mkl_packed_forms() { return WeightCache::FormsHeld(); }

const char* tf_mkl_machine() {
  return Reply([] {
    const Machine machine = ThisMachine(DefaultThreads());
    return Line("instruction_set", kInstructionSets[static_cast<int>(machine.isa)].name) +
           Line("l1", std::to_string(machine.caches.l1)) +
           Line("l2", std::to_string(machine.caches.l2)) +
           Line("threads", std::to_string(machine.threads)) +
           Line("vnni", std::to_string(machine.extensions.vnni)) +
           Line("bfloat16", std::to_string(machine.extensions.bfloat16)) +
           Line("amx", std::to_string(machine.extensions.amx));
  });
}

// How often each algorithm has run.
const char* tf_mkl_runs() {
  return Reply([] {
    std::string text;
    for (int i = 0; i < kAlgorithmCount; ++i) {
      text += Line(kAlgorithmNames[i], std::to_string(ProcessTally()[static_cast<Algorithm>(i)]));
    }
    return text;
  });
}

// Returns the nanoseconds that each clock has counted since the last call.
const char* tf_mkl_times() {
  return Reply([] {
    std::string text;
    for (const auto& [name, time] : TakeTimes()) text += Line(name, std::to_string(time));
    return text;
  });
}

// Quantizes a row-major matrix as a kernel on this machine would. Returns no text.
const char* tf_mkl_round_weights(const float* weights, int64_t depth, int64_t columns,
                                 const float* scale, int64_t channels, const float* input_scales,
                                 const float* means, int8_t* values, float* scales,
                                 float* corrections) {
  return Reply([&] {
    const KernelScope scope(1);
    const Context context = {ThisMachine(1), PooledAllocator(), ProcessTally()};
    RoundWeights(context, {weights, depth, columns, columns, 1, scale},
                 {Element::kByte, channels, input_scales, nullptr, means, false},
                 {values, scales, corrections});
    return std::string();
  });
}

// Packs a row-major matrix in the first of these formats that can hold it.
// Calls allocate(bytes) for each that it tries. Returns no text.
const char* tf_mkl_pack_blocks(const float* weights, int64_t depth, int64_t columns,
                               const char* const* formats, int count, void* (*allocate)(int64_t)) {
  return Reply([&] {
    const KernelScope scope(DefaultThreads());
    const std::vector<std::string> names(formats, formats + count);
    PackBlocks({ThisMachine(Threads()), PooledAllocator(), ProcessTally()},
               {weights, depth, columns, columns, 1}, FormatsNamed(names), allocate);
    return std::string();
  });
}

// Chooses the input scales for a row-major matrix as a kernel would. Returns no text.
const char* tf_mkl_balancing_scales(const float* weights, int64_t depth, int64_t columns,
                                    int64_t channels, float* scales) {
  return Reply([&] {
    const KernelScope scope(1);
    const Context context = {ThisMachine(1), PooledAllocator(), ProcessTally()};
    BalancingScales(context, {weights, depth, columns, columns, 1}, channels, scales);
    return std::string();
  });
}

// Whether a program can hold this serialized NodeDef as a step.
bool tf_mkl_is_step(const char* node_def, int64_t size) noexcept try {
  return StoredNode(std::string_view(node_def, size)).MakeKernel() != nullptr;
} catch (const std::exception&) {
  return false;
}

// `machine` has each key that tf_mkl_machine gives, followed by its value.
const char* tf_mkl_plan(const char* node_def, int64_t size, const int64_t* shapes, int64_t inputs,
                        const char* const* machine, bool with_tasks) {
  return Reply([&] {
    const TextAttributes facts(UpToNull(machine));
    const std::string name = facts.String("instruction_set");
    int isa = 0;
    while (isa < kIsaCount && name != kInstructionSets[isa].name) ++isa;
    MKL_REQUIRE(isa < kIsaCount, "Unknown instruction set " + name);
    const int threads = std::clamp<int64_t>(facts.Int("threads"), 1, kMostThreads);
    const Caches caches = {Count({facts.Int("l1")}), Count({facts.Int("l2")})};
    const Extensions extensions = {facts.Bool("vnni"), facts.Bool("bfloat16"), facts.Bool("amx")};
    return Answer(*StoredNode(std::string_view(node_def, size)).MakeKernel(),
                  {static_cast<Isa>(isa), caches, threads, extensions}, ReadShapes(shapes, inputs),
                  with_tasks);
  });
}

MKL_FOR_PYTHON(tf_mkl_onednn_version);
MKL_FOR_PYTHON(tf_mkl_onednn_path);
MKL_FOR_PYTHON(tf_mkl_sees_ownership);
MKL_FOR_PYTHON(tf_mkl_vector_width);
MKL_FOR_PYTHON(tf_mkl_packings);
MKL_FOR_PYTHON(tf_mkl_packed_forms);
MKL_FOR_PYTHON(tf_mkl_machine);
MKL_FOR_PYTHON(tf_mkl_runs);
MKL_FOR_PYTHON(tf_mkl_times);
MKL_FOR_PYTHON(tf_mkl_round_weights);
MKL_FOR_PYTHON(tf_mkl_pack_blocks);
MKL_FOR_PYTHON(tf_mkl_balancing_scales);
MKL_FOR_PYTHON(tf_mkl_is_step);
MKL_FOR_PYTHON(tf_mkl_plan);

// Written only while the library loads.
std::map<std::string, void*, std::less<>>& Listed() {
  static auto& listed = *new std::map<std::string, void*, std::less<>>;
  return listed;
}

}  // namespace

ForPython::ForPython(const char* name, void* function) { Listed()[name] = function; }

void* FindForPython(const char* name) {
  const auto found = Listed().find(name);
  return found == Listed().end() ? nullptr : found->second;
}

}  // namespace mkl
