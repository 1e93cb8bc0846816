// The classes and operations of quern/attention.h.
#include "quern/attention.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"

namespace quern::python {
namespace {

using namespace nb::literals;

struct OwnedCache {
  KvCache cache;
  nb::object memory;
};

void construct(OwnedCache* self, int64_t pages, int kv_heads, int head_size, std::string_view format,
               const DeviceName& device) {
  KvCache cache{nullptr, cache_type_named(format), pages, kv_heads, head_size, device_named(device).value_or(Device{})};
  nb::object memory = allocate_bytes(cache.bytes(), cache.device);
  cache.data = view_of("KvCache", "its memory", memory).tensor.data;
  new (self) OwnedCache{cache, std::move(memory)};
}

Sequences sequences_of(const Call& call, const AnyArray& pages, const AnyArray& starts) {
  return {call.input("pages", pages), call.input("starts", starts)};
}

}  // namespace

CacheType cache_type_named(std::string_view name) {
  const std::string_view format = format_info(format_named(name)).name;
  if (format != "F16" && format != "Q8_0") {
    Arguments("KvCache", {}).refuse("the format is {}, but must be F16 or Q8_0", format);
  }
  return format == "F16" ? CacheType::kF16 : CacheType::kQ8_0;
}

void bind_attention(nb::module_& module) {
  module.attr("PAGE_TOKENS") = kPageTokens;
  nb::class_<OwnedCache>(module, "KvCache", "A pool of pages, each for PAGE_TOKENS positions of one sequence.")
      .def("__init__", construct, "pages"_a, "kv_heads"_a, "head_size"_a, nb::kw_only(), "format"_a = "F16",
           or_none("device"), "The format is F16 or Q8_0. On a GPU, the memory is PyTorch's.")
      .def_prop_ro("pages", [](const OwnedCache& self) { return self.cache.pages; })
      .def_prop_ro("device", [](const OwnedCache& self) { return to_string(self.cache.device); })
      .def_prop_ro("nbytes", [](const OwnedCache& self) { return self.cache.bytes(); });

  module.def(
      "store_kv",
      [](const AnyArray& keys, const AnyArray& values, const OwnedCache& cache, const AnyArray& pages,
         const AnyArray& starts) {
        Call call("store_kv", cache.cache.device);
        const ConstTensor new_keys = call.input("keys", keys);
        const ConstTensor new_values = call.input("values", values);
        const Sequences sequences = sequences_of(call, pages, starts);
        call.run([&](Stream stream) { store_kv(new_keys, new_values, cache.cache, sequences, stream); });
      },
      "keys"_a, "values"_a, "cache"_a, "pages"_a, "starts"_a,
      "Writes [sequences, tokens, kv_heads, head_size] from `starts` on. pages[s] lists sequence s's pages.");

  module.def(
      "attention",
      [](const Array& queries, const OwnedCache& cache, const AnyArray& pages, const AnyArray& starts,
         std::optional<float> scale, bool causal, int64_t window, float soft_cap, float alibi_max_bias,
         const AnyArray& mask, const AnyArray& sinks, const AnyArray& lengths, const Array& out) {
        Call call("attention", cache.cache.device);
        const ConstTensor input = call.input("queries", queries);
        const Sequences sequences = sequences_of(call, pages, starts);
        const AttentionOptions options{scale,
                                       causal,
                                       window,
                                       soft_cap,
                                       alibi_max_bias,
                                       call.optional("mask", mask),
                                       call.optional("sinks", sinks),
                                       call.optional("lengths", lengths)};
        const Tensor output = call.output("out", out, {queries, input.shape, input.type});
        return call.run([&](Stream stream) { attention(input, cache.cache, sequences, output, options, stream); });
      },
      "queries"_a, "cache"_a, "pages"_a, "starts"_a, nb::kw_only(), or_none("scale"), "causal"_a = true, "window"_a = 0,
      "soft_cap"_a = 0.0, "alibi_max_bias"_a = 0.0, or_none("mask"), or_none("sinks"), or_none("lengths"),
      or_none("out"),
      "Attention of queries [sequences, tokens, heads, head_size], whose positions run from `starts` on.");
}

}  // namespace quern::python
