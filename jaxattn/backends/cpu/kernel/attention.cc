// The function that XLA calls for attention: it reads the arguments, and shares the tasks among XLA's own threads.
#include "threads.h"
#include "tiles.h"

namespace jaxattn {
namespace {

namespace ffi = xla::ffi;

constexpr int64_t kScoresPerThread = 8192;  // with less to do, a thread takes longer to wake than it saves

void run(const Call& call, ffi::ThreadPool& pool) {
  // The requests' rows are adjacent, so padding can only come before them and after them.
  const Request& last = call.requests[call.num_requests - 1];
  call.finish_padding({0, call.requests[0].first_token});
  call.finish_padding({last.first_token + last.num_tokens, call.num_tokens});

  std::deque<Tile> tiles = make_tiles(call);
  std::vector<Task> tasks = make_tasks(tiles);
  int64_t scores = 0;
  for (const Task& task : tasks) scores += task.scores;
  share(pool, scores / kScoresPerThread, tasks.size(), [&](size_t i) {
    const Task& task = tasks[i];
    auto attend = task.tile->narrow ? narrow::attend : wide::attend;
    attend(call, *task.tile, task.split);
    task.tile->end_split();
  });
}

using Buffer = ffi::AnyBuffer;
using Integers = ffi::Span<const int64_t>;

// An option that is off comes as an empty array.
template <typename T>
const T* data_of(const Buffer& buffer) {
  return buffer.element_count() ? static_cast<const T*>(buffer.untyped_data()) : nullptr;
}

// `geometry` is a `Half` of core/pool.py from its offset on, which counts elements.
Half half_of(const Buffer& array, Integers geometry, int64_t layer, Format format) {
  int64_t size = bytes_of(format);
  const char* start = data_of<char>(array) + (geometry[0] + layer * geometry[1]) * size;
  return {start, geometry[2] * size, geometry[3] * size, geometry[4] * size, static_cast<int>(geometry[5])};
}

ffi::Error attend(ffi::ThreadPool pool, Buffer q, Buffer k, Buffer v, Buffer layer, Buffer table, Buffer requests,
                  Buffer tree, Buffer ranges, Buffer mask, Buffer scales, Buffer v_scale, Buffer slopes, Buffer sinks,
                  ffi::Result<Buffer> out, ffi::Result<Buffer> lse, Integers formats, Integers k_geometry,
                  Integers v_geometry, bool latent, bool split_keys, int64_t num_layers, int64_t num_pages,
                  int64_t page_size, Integers window, float soft_cap) {
  Call call;
  call.q = data_of<char>(q);
  call.out = static_cast<char*>(out->untyped_data());
  call.lse = static_cast<float*>(lse->untyped_data());
  call.q_format = static_cast<Format>(formats[0]);
  call.kv_format = static_cast<Format>(formats[1]);
  call.out_format = static_cast<Format>(formats[2]);
  call.num_tokens = q.dimensions()[0];
  call.num_requests = requests.dimensions()[0];
  call.heads = q.dimensions()[1];
  call.kv_heads = scales.dimensions()[1];
  call.group = call.heads / call.kv_heads;

  int64_t layer_index = *data_of<int32_t>(layer);
  bool layer_exists = layer_index >= 0 && layer_index < num_layers;
  call.k = half_of(k, k_geometry, layer_exists ? layer_index : 0, call.kv_format);
  call.v = half_of(v, v_geometry, layer_exists ? layer_index : 0, call.kv_format);
  call.latent = latent;
  call.split_keys = split_keys;
  call.num_pages = layer_exists ? num_pages : 0;
  call.page_size = page_size;
  call.table = data_of<int32_t>(table);
  call.table_width = table.dimensions().size() == 2 ? table.dimensions()[1] : 0;
  call.requests = data_of<Request>(requests);

  call.left = window[0];
  call.right = window[1];
  call.tree = data_of<TreeRow>(tree);
  call.ranges = data_of<RangeRow>(ranges);
  call.mask = data_of<uint32_t>(mask);
  call.mask_words = mask.dimensions().back();
  call.scales = data_of<float>(scales);
  call.slopes = data_of<float>(slopes);
  call.sinks = data_of<float>(sinks);
  call.v_scale = *data_of<float>(v_scale);
  call.soft_cap = soft_cap;

  try {
    run(call, pool);
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxattn's attention ran out of memory");
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxattn

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* jaxattn_attention(XLA_FFI_CallFrame*);

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxattn_attention, jaxattn::attend,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<jaxattn::Buffer>()  // q
                                  .Arg<jaxattn::Buffer>()  // k
                                  .Arg<jaxattn::Buffer>()  // v
                                  .Arg<jaxattn::Buffer>()  // layer
                                  .Arg<jaxattn::Buffer>()  // table
                                  .Arg<jaxattn::Buffer>()  // requests
                                  .Arg<jaxattn::Buffer>()  // tree
                                  .Arg<jaxattn::Buffer>()  // ranges
                                  .Arg<jaxattn::Buffer>()  // mask
                                  .Arg<jaxattn::Buffer>()  // scales
                                  .Arg<jaxattn::Buffer>()  // v_scale
                                  .Arg<jaxattn::Buffer>()  // slopes
                                  .Arg<jaxattn::Buffer>()  // sinks
                                  .Ret<jaxattn::Buffer>()  // out
                                  .Ret<jaxattn::Buffer>()  // lse
                                  .Attr<jaxattn::Integers>("formats")
                                  .Attr<jaxattn::Integers>("k_geometry")
                                  .Attr<jaxattn::Integers>("v_geometry")
                                  .Attr<bool>("latent")
                                  .Attr<bool>("split_keys")
                                  .Attr<int64_t>("num_layers")
                                  .Attr<int64_t>("num_pages")
                                  .Attr<int64_t>("page_size")
                                  .Attr<jaxattn::Integers>("window")
                                  .Attr<float>("soft_cap"));
