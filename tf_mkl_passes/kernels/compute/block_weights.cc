#include "compute/block_weights.h"

#include <atomic>
#include <cstring>

namespace mkl {
namespace {

struct Header {
  int64_t format, depth, columns;
  int64_t unused[5];  // so that the panels start a cache line
};

const FormatTraits& TraitsOf(WeightFormat format) { return kWeightFormats[int(format)]; }

const BlockKernels& KernelsOf(const Context& context, WeightFormat format) {
  return NarrowKernelsFor(context.machine.isa).blocks[int(format)];
}

int64_t PanelBytes(WeightFormat format, int64_t depth) {
  return Count({DivUp(depth, kBlockDepth), TraitsOf(format).block_bytes()});
}

int64_t BytesOf(WeightFormat format, int64_t depth, int64_t columns) {
  return sizeof(Header) + Count({DivUp(columns, kBlockColumns), PanelBytes(format, depth)});
}

bool TryToPack(const Context& context, const Matrix<float>& m, WeightFormat format, uint8_t* out) {
  const FormatTraits& traits = TraitsOf(format);
  const auto pack = KernelsOf(context, format).pack;
  std::atomic<bool> holds{true};
  auto pack_panels = [&](int64_t panel, int64_t end) {
    uint8_t* block = out + panel * PanelBytes(format, m.depth);
    for (; panel < end && holds; ++panel) {
      for (int64_t top = 0; top < m.depth; top += kBlockDepth, block += traits.block_bytes()) {
        float tile[kBlockDepth][kBlockColumns];
        const int64_t rows = std::min(kBlockDepth, m.depth - top);
        m.ReadPanel(context.kernels<float>(), {top, top + rows}, panel * kBlockColumns,
                    kBlockColumns, tile[0]);
        // Spare rows meet zeros. They must not widen a block's range, which may lack zero itself.
        for (int64_t k = rows; k < kBlockDepth; ++k) {
          for (int64_t c = 0; c < kBlockColumns; ++c)
            tile[k][c] = traits.zero_bytes ? tile[0][c] : 0;
        }
        if (!pack(tile[0], block)) holds = false;
      }
    }
  };
  context.ParallelRanges(DivUp(m.columns, kBlockColumns), m.depth * kBlockColumns, pack_panels);
  return holds;
}

}  // namespace

BlockMatrix BlockMatrix::At(const void* data) {
  Header header;
  std::memcpy(&header, data, sizeof header);
  return {WeightFormat(header.format), header.depth, header.columns,
          static_cast<const uint8_t*>(data) + sizeof header};
}

BlockMatrix BlockMatrix::Read(const void* data, int64_t size) {
  MKL_REQUIRE(size >= int64_t(sizeof(Header)), "The packed weights are damaged");
  const BlockMatrix m = At(data);
  MKL_REQUIRE(int(m.format) >= 0 && int(m.format) < kWeightFormatCount,
              "The packed weights are damaged, or need a later version of the op library");
  auto is_size = [&](int64_t n) { return n > 0 && n < 2 * size; };
  MKL_REQUIRE(
      is_size(m.depth) && is_size(m.columns) && BytesOf(m.format, m.depth, m.columns) == size,
      "The packed weights are damaged");
  return m;
}

WeightFormats FormatsNamed(const std::vector<std::string>& names) {
  WeightFormats formats;
  for (const std::string& name : names) {
    const auto found = std::find_if(std::begin(kWeightFormats), std::end(kWeightFormats),
                                    [&](const FormatTraits& each) { return name == each.name; });
    MKL_REQUIRE(found != std::end(kWeightFormats), "Unknown format of weights " + name);
    formats.push_back(WeightFormat(found - kWeightFormats));
  }
  MKL_REQUIRE(!formats.empty() &&
                  (TraitsOf(formats.back()).rounds() || formats.back() == WeightFormat::kFloat32),
              "The last format must be one that can hold any weights");
  return formats;
}

void PackBlocks(const Context& context, const Matrix<float>& m, const WeightFormats& formats,
                const std::function<void*(int64_t bytes)>& allocate) {
  for (WeightFormat format : formats) {
    auto* const out = static_cast<uint8_t*>(allocate(BytesOf(format, m.depth, m.columns)));
    const Header header = {int(format), m.depth, m.columns, {}};
    std::memcpy(out, &header, sizeof header);
    if (TryToPack(context, m, format, out + sizeof header)) return;
  }
}

Storage InBlocks(const Context& context, const Weights<float>& weights,
                 const WeightFormats& formats) {
  auto pack = [&] {
    const Allocator& allocator = context.allocator;
    Storage storage;
    PackBlocks(context, weights.matrix, formats, [&](int64_t bytes) {
      storage = nullptr;
      return (storage = weights.kept() ? allocator.Lasting(bytes) : allocator.Temporary(bytes))
          .get();
    });
    return storage;
  };
  Form form = {Form::kBlocks};
  for (WeightFormat format : formats) form.details.push_back(int(format));
  return weights.kept() ? weights.store->Get(form, std::ref(pack)) : pack();
}

void BlockLayers(const Context& context, const float* in, int64_t rows,
                 const std::vector<BlockLayer>& layers) {
  context.tally.Add(Algorithm::kBlockProduct);
  const int64_t depth = layers[0].weights.depth, blocks = DivUp(depth, kBlockDepth);
  // The layers stand side by side as one matrix of whole panels.
  int64_t panels = 0, widest_row = 0;
  Array<uint8_t> prepared[sizeof(float) + 1];  // by the size of a number
  for (const BlockLayer& layer : layers) {
    panels += DivUp(layer.weights.columns, kBlockColumns);
    const FormatTraits& traits = TraitsOf(layer.weights.format);
    Array<uint8_t>& own = prepared[traits.input_bytes];
    if (own) continue;
    const int64_t row_bytes = blocks * traits.input_block_bytes();
    own = context.Temporary<uint8_t>(Count({rows, row_bytes}));
    widest_row = std::max(widest_row, row_bytes);
    context.ParallelRanges(rows, depth, [&](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        KernelsOf(context, layer.weights.format)
            .prepare(in + row * depth, depth, own.get() + row * row_bytes);
      }
    });
  }

  const Grid grid =
      PlanBlockProduct(context.machine, {rows, depth, panels * kBlockColumns}, widest_row);
  context.ParallelFor(grid, [&](const Grid::Task& task) {
    int64_t start = 0;
    for (const auto& [weights, scale, epilogue, out] : layers) {
      const int64_t first = std::max<int64_t>(task.columns.begin - start, 0);
      const int64_t count = std::min(task.columns.end - start, weights.columns) - first;
      start += RoundUp(weights.columns, kBlockColumns);
      if (count <= 0) continue;
      const FormatTraits& traits = TraitsOf(weights.format);
      const int64_t offset = task.rows.begin * weights.columns + first;
      KernelsOf(context, weights.format)
          .product({prepared[traits.input_bytes].get() +
                        task.rows.begin * blocks * traits.input_block_bytes(),
                    task.rows.size(), blocks,
                    weights.panels + first / kBlockColumns * blocks * traits.block_bytes(), count,
                    scale ? scale + first : nullptr, epilogue.At(offset, first), out + offset,
                    weights.columns, context.machine.extensions.vnni});
    }
  });
}

}  // namespace mkl
