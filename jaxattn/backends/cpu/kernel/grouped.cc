// The grouped product behind `jaxattn.moe`: each run of rows times its own matrix, which is decoded a panel at a time.
//
// A result is summed in the same order however many rows its group has, so its bits do not depend on its neighbours.
#include <vector>

#include "panels.h"
#include "threads.h"

namespace jaxattn {
namespace {

namespace ffi = xla::ffi;

// The sums that stay in registers: those of kInputs rows of x, with kOutputs rows of the matrix.
constexpr int kInputs = kRegisters == 16 ? 3 : 4, kOutputs = 4;
constexpr int kPanelValues = 4096;  // half of the smallest first cache
// A task's rows of x stay in the second cache while it walks over its rows of the matrix.
constexpr int kTaskInputs = 48, kTaskOutputs = 128;
constexpr int64_t kProductsPerThread = 1 << 17;  // with less to do, a thread takes longer to wake than it saves

struct Product {
  Weights w;
  const float* x;
  int64_t x_pitch;
  const int32_t* sources;
  float* out;
};

struct Piece {
  int64_t group, first_input, first_output;
  int inputs, outputs;
};

// With AVX2's few registers, GCC would rather load a vector again for each use.
INLINE Floats in_register(Floats x) {
#if JAXATTN_LANES == 8 && defined(__AVX2__)
  asm("" : "+x"(x));
#endif
  return x;
}

// Where a panel's sums go.
struct Target {
  float* out;
  int64_t pitch;
  int outputs;
};

// The bytes that the next panel is decoded from. They are asked for while this one is multiplied, a line at a time.
struct Ahead {
  const char* start;
  int64_t pitch, step;  // between its rows, and along one for each kOutputs vectors
};

// Add to `out[i][j]` the product of the row `x[i]` with the panel's row j.
template <int Inputs, bool Fetch = true>
void multiply(const float* const* x, const Floats* panel, int pitch, int64_t vectors, Target target, Ahead ahead) {
  constexpr int kSums = round_up(Inputs * kOutputs, kLanes);
  Floats sums[Inputs * kOutputs];
  UNROLL for (int i = 0; i < Inputs * kOutputs; ++i) sums[i] = Floats{};
  _Pragma("GCC unroll 2") for (uint64_t v = 0; v < vectors; ++v) {
    if (Fetch) __builtin_prefetch(ahead.start + v % kOutputs * ahead.pitch + v / kOutputs * ahead.step, 0, 2);
    Floats inputs[Inputs];
    UNROLL for (int i = 0; i < Inputs; ++i) inputs[i] = load<Floats>(x[i] + v * kLanes);
    UNROLL for (int j = 0; j < kOutputs; ++j) {
      Floats weights = in_register(panel[j * pitch + v]);
      UNROLL for (int i = 0; i < Inputs; ++i) sums[i * kOutputs + j] += inputs[i] * weights;
    }
  }
  Floats padded[kSums], totals[kSums / kLanes];
  UNROLL for (int i = 0; i < kSums; ++i) padded[i] = i < Inputs * kOutputs ? sums[i] : Floats{};
  UNROLL for (int i = 0; i < kSums / kLanes; ++i) totals[i] = lane_sums(padded + i * kLanes);
  for (int i = 0; i < Inputs; ++i) {
    for (int j = 0; j < target.outputs; ++j) target.out[i * target.pitch + j] += scalars(totals)[i * kOutputs + j];
  }
}

void run(const Product& product, const Piece& piece) {
  constexpr decltype(&multiply<1>) kMultiply[] = {nullptr, multiply<1>, multiply<2>, multiply<3>, multiply<kInputs>};
  const Weights& w = product.w;
  const int height = w.by_column ? kChunk : kOutputs, most_depth = kPanelValues / height;
  const int pitch = most_depth / kLanes + 2;  // so that the panel's rows fall in different sets of the cache
  Floats panel[kPanelValues / kLanes + 2 * kChunk] = {};

  float* out = product.out + piece.first_input * w.rows + piece.first_output;
  for (int i = 0; i < piece.inputs; ++i) std::fill_n(out + i * w.rows, piece.outputs, 0.0f);
  for (int64_t first = 0; first < w.columns; first += most_depth) {
    const int depth = std::min<int64_t>(most_depth, w.columns - first), vectors = round_up(depth, kChunk) / kLanes;
    const float* x[kTaskInputs];
    for (int i = 0; i < piece.inputs; ++i) {
      x[i] = product.x + product.sources[piece.first_input + i] * product.x_pitch + first;
    }
    for (int top = 0; top < piece.outputs; top += height) {
      const int count = std::min(height, piece.outputs - top);
      const int64_t row = piece.first_output + top;
      Ahead ahead = {reinterpret_cast<const char*>(panel), 0, 0};
      if (w.by_column) {
        read_rows_by_column(w, piece.group, row, count, first, depth, panel, pitch);
      } else {
        for (int j = 0; j < count; ++j) read_row(w, piece.group, row + j, first, depth, panel + j * pitch);
        ahead = {w.address(piece.group, row + count, first), w.bytes(w.columns), w.bytes(kOutputs * kLanes)};
      }
      for (int i = 0; i < piece.inputs; i += kInputs) {
        for (int j = 0; j < count; j += kOutputs) {
          Target target = {out + i * w.rows + top + j, w.rows, std::min(kOutputs, count - j)};
          const int inputs = std::min(kInputs, piece.inputs - i);
          auto function = i > 0 && inputs == kInputs ? multiply<kInputs, false> : kMultiply[inputs];
          function(x + i, panel + j * pitch, pitch, vectors, target, ahead);
        }
      }
    }
  }
}

std::vector<Piece> make_pieces(const int32_t* starts, int64_t groups, int64_t outputs) {
  std::vector<Piece> pieces;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t start = starts[group], size = starts[group + 1] - start;
    if (!size) continue;
    const int64_t step = round_up(divide_up(size, divide_up(size, kTaskInputs)), kInputs);
    for (int64_t output = 0; output < outputs; output += kTaskOutputs) {
      const int width = std::min<int64_t>(kTaskOutputs, outputs - output);
      for (int64_t done = 0; done < size; done += step) {
        pieces.push_back({group, start + done, output, static_cast<int>(std::min(step, size - done)), width});
      }
    }
  }
  return pieces;
}

using Buffer = ffi::AnyBuffer;

// A `GroupedProduct` of moe/unfused.py. The rows of `x` are padded with zeros to whole chunks.
ffi::Error grouped(ffi::ThreadPool pool, Buffer x, Buffer sources, Buffer starts, Buffer values, Buffer block_scales,
                   ffi::Result<Buffer> out, int64_t format, bool fp4, bool by_column, ffi::Span<const int64_t> block,
                   bool swizzled) {
  Product product;
  Weights& w = product.w;
  w.values = static_cast<const char*>(values.untyped_data());
  w.block_scales = block_scales.element_count() ? static_cast<const char*>(block_scales.untyped_data()) : nullptr;
  w.format = static_cast<Format>(format);
  w.fp4 = fp4;
  w.by_column = by_column;
  w.swizzled = swizzled;
  w.rows = out->dimensions()[1];
  w.columns = values.dimensions()[by_column ? 1 : 2] * (fp4 ? 2 : 1);
  w.block_rows = block[0];
  w.block_columns = block[1];
  w.scale_rows = block_scales.dimensions()[1];
  w.scale_columns = block_scales.dimensions()[2];
  product.x = static_cast<const float*>(x.untyped_data());
  product.x_pitch = x.dimensions()[1];
  product.sources = static_cast<const int32_t*>(sources.untyped_data());
  product.out = static_cast<float*>(out->untyped_data());

  const auto* group_starts = static_cast<const int32_t*>(starts.untyped_data());
  const int64_t groups = values.dimensions()[0], used = group_starts[groups];
  std::fill(product.out + used * w.rows, product.out + out->element_count(), 0.0f);
  try {
    std::vector<Piece> pieces = make_pieces(group_starts, groups, w.rows);
    int64_t threads = used * w.rows * w.columns / kProductsPerThread;
    share(pool, threads, pieces.size(), [&](size_t i) { run(product, pieces[i]); });
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxattn's grouped product ran out of memory");
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxattn

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* jaxattn_grouped_product(XLA_FFI_CallFrame*);

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxattn_grouped_product, jaxattn::grouped,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<jaxattn::Buffer>()  // x
                                  .Arg<jaxattn::Buffer>()  // sources
                                  .Arg<jaxattn::Buffer>()  // starts
                                  .Arg<jaxattn::Buffer>()  // values
                                  .Arg<jaxattn::Buffer>()  // block_scales
                                  .Ret<jaxattn::Buffer>()  // out
                                  .Attr<int64_t>("format")
                                  .Attr<bool>("fp4")
                                  .Attr<bool>("by_column")
                                  .Attr<xla::ffi::Span<const int64_t>>("block")
                                  .Attr<bool>("swizzled"));
