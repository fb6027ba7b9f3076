#include "compute/fusion_plan.h"

namespace mkl {
namespace {

template <typename Id>
void Check(const IdCheck& check, const Id* ids, size_t depth) {
  const Mode mode = depth < check.modes.size() ? check.modes[depth] : Mode{1, 0};
  for (int64_t i = 0; i < (mode.stride ? mode.size : 1); ++i, ids += mode.stride) {
    if (depth + 1 < check.modes.size()) {
      Check(check, ids, depth + 1);
      continue;
    }
    const int64_t id = *ids;
    MKL_REQUIRE(
        id >= check.least && id < check.limit,
        "The index " + std::to_string(id) + " is not in [0, " + std::to_string(check.limit) + ")");
  }
}

}  // namespace

int FusionPlan::AddBuffer(BufferType type, int64_t size) {
  types.push_back(type), sizes.push_back(size), last_use.push_back(-1);
  return types.size() - 1;
}

void FusionPlan::Add(TileLoop loop) {
  NoteUses(loop.Buffers());
  stages.emplace_back(std::move(loop));
}

void FusionPlan::Add(IdCheck check) {
  NoteUses({check.buffer});
  stages.emplace_back(std::move(check));
}

void FusionPlan::Add(MaskSetup setup) {
  NoteUses({setup.mask, setup.rate});
  stages.emplace_back(setup);
}

void FusionPlan::NoteUses(std::vector<int> buffers) {
  for (int buffer : buffers) last_use[buffer] = stages.size();
  uses.push_back(std::move(buffers));
}

void FusionPlan::Run(const Context& context, std::vector<void*> buffers) const {
  std::vector<Storage> owned(types.size());
  buffers.resize(types.size());
  for (size_t i = 0; i < stages.size(); ++i) {
    for (int b : uses[i]) {
      if (buffers[b]) continue;
      const size_t bytes = types[b] == BufferType::kFloat ? sizeof(float) : sizeof(int64_t);
      buffers[b] = (owned[b] = context.allocator.Temporary(sizes[b] * bytes)).get();
    }
    if (const auto* check = std::get_if<IdCheck>(&stages[i])) {
      WithType(types[check->buffer], buffers[check->buffer],
               [&](auto* ids) { Check(*check, ids + check->offset, 0); });
    } else if (const auto* setup = std::get_if<MaskSetup>(&stages[i])) {
      new (buffers[setup->mask])
          RandomMask{*static_cast<uint64_t*>(buffers[setup->key]),
                     static_cast<uint64_t*>(buffers[setup->counter]),
                     RandomMask::LeastFor(*static_cast<float*>(buffers[setup->rate]))};
    } else {
      std::get<TileLoop>(stages[i]).Run(context, buffers.data());
    }
    for (int b : uses[i]) {
      if (last_use[b] == int64_t(i)) owned[b] = nullptr;
    }
  }
}

}  // namespace mkl
