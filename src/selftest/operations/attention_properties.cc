// store_kv and attention. A cache is opaque, so each is checked through the other.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/operations.h"
#include "quern/attention.h"
#include "selftest/operations/properties.h"

namespace quern::test {
namespace {

constexpr int kBlock = 32;  // of a Q8_0 cache

struct Sizes {
  int head_size, kv_heads, group;
  int64_t sequences, tokens;
  int64_t past;  // of the longest sequence
  bool has_huge_cache = false;
};

enum class Contents {
  kAny,       // normal numbers, which the cache rounds
  kExact,     // numbers that both kinds of cache keep
  kCounting,  // equal scores, and values that mark their position, so that each visible key counts
};

int64_t pages_for(int64_t positions) { return (positions + kPageTokens - 1) / kPageTokens; }

// Each block is multiples of a power of two, with one of 127 times that.
PerElement exact_numbers(Case& test, int head_size) {
  return [&random = test.random, head_size, step = 0.0, peak = int64_t{0}](int64_t i) mutable {
    const int64_t element = i % head_size;
    if (element % kBlock == 0) {
      step = random.pick({0x1p-5, 0x1p-6});
      peak = random.between(element, std::min<int64_t>(element + kBlock, head_size) - 1);
    }
    const float number = random.normal();
    return step * (element == peak ? std::copysign(127.F, number) : std::nearbyint(32 * number));
  };
}

// Sequences that each store a past of their own, in two pieces, and then their new tokens together. Sometimes they
// store a surplus after the past, which the new tokens replace, or their lengths hide.
class Scene {
 public:
  Scene(Case& test, const Sizes& sizes, Contents contents, bool has_lengths = false)
      : test_(test), sizes_(sizes), contents_(contents), surplus_(test.random.pick({0, 0, 0, 3, 80})) {
    Random& random = test.random;
    const int64_t longest = random.between(0, std::max<int64_t>(sizes.sequences - 1, 0));
    starts = &test.ids("starts", {sizes.sequences},
                       [&](int64_t i) { return i == longest ? sizes.past : random.between(0, sizes.past); });
    // Queries then lie anywhere, even after all keys.
    if (has_lengths) {
      lengths = &test.ids("lengths", {sizes.sequences},
                          [&](int64_t) { return random.one_in(10) ? 0 : random.between(1, positions()); });
    }
    lay_out_pages(sizes.has_huge_cache);
    cuts_ = &test.ids("cuts", {2 * sizes.sequences}, [&](int64_t i) { return i % 2 * random.between(0, past(i / 2)); });
    for (const bool is_value : {false, true}) {
      past_[is_value] = &rows(is_value ? "past values" : "past keys",
                              (has_lengths ? positions() : sizes.past) + surplus_, is_value, [](int64_t) { return 0; });
      if (has_lengths) continue;
      new_[is_value] =
          &rows(is_value ? "values" : "keys", sizes.tokens, is_value, [&](int64_t sequence) { return past(sequence); });
    }
    const Shape shape{sizes.sequences, sizes.tokens, heads(), sizes.head_size};
    const auto [x, result] = test.input_and_output(shape, test.normal(0, contents == Contents::kCounting ? 0 : 2));
    queries = &x, out = &result;
  }

  [[nodiscard]] int64_t heads() const { return sizes_.kv_heads * sizes_.group; }
  [[nodiscard]] int64_t positions() const { return sizes_.past + sizes_.tokens; }

  void store(const Side& on) const {
    for (int64_t sequence = 0; sequence < sizes_.sequences; ++sequence) {
      const auto own = [&](const Array* array) { return slice(on(*array), 0, sequence, 1); };
      const auto cut = static_cast<int64_t>(cuts_->given[2 * sequence + 1]);
      for (const int piece : {0, 1}) {
        const int64_t first = piece * cut, count = piece == 0 ? cut : past(sequence) + surplus_ - cut;
        if (count == 0) continue;
        store_kv(slice(own(past_[0]), 1, first, count), slice(own(past_[1]), 1, first, count), cache(on),
                 {own(pages), slice(on(*cuts_), 0, 2 * sequence + piece, 1)}, on.stream);
      }
    }
    if (lengths == nullptr) store_kv(on(*new_[0]), on(*new_[1]), cache(on), {on(*pages), on(*starts)}, on.stream);
  }

  void attend(const Side& on) const {
    AttentionOptions own = options;
    own.mask = on(mask), own.sinks = on(sinks), own.lengths = on(lengths);
    attention(on(*queries), cache(on), {on(*pages), on(*starts)}, on(*out), own, on.stream);
  }

  void check() const {
    test_.note(fmt::format("scale {}, causal {}, window {}, soft_cap {}, alibi_max_bias {}", scale(), options.causal,
                           options.window, options.soft_cap, options.alibi_max_bias));
    test_.run([&](const Side& on) { store(on), attend(on); });
    expect_right();
  }

  void expect_right() const {
    if (contents_ == Contents::kCounting) {  // only the division by the count is rounded, perhaps to F16
      return test_.expect_near(*out, [&](int64_t i) { return 0x1p-11 * out->expected[i] + kLeastFloat; });
    }
    const Vector deviations = result_deviations();
    test_.expect_noise(*out, [&](int64_t i) { return deviations[i]; });
  }

  AttentionOptions options;
  Array *starts = nullptr, *pages = nullptr, *queries = nullptr, *out = nullptr;
  const Array *lengths = nullptr, *mask = nullptr, *sinks = nullptr;
  int64_t pool_pages = 0;

 private:
  [[nodiscard]] int64_t past(int64_t sequence) const {
    return static_cast<int64_t>((lengths != nullptr ? lengths : starts)->given[sequence]);
  }
  [[nodiscard]] float scale() const { return options.scale.value_or(1 / std::sqrt(sizes_.head_size)); }

  [[nodiscard]] KvCache cache_on(Device device, void* data = nullptr) const {
    return {data, type_, pool_pages, sizes_.kv_heads, sizes_.head_size, device};
  }
  [[nodiscard]] KvCache cache(const Side& on) const {
    KvCache own = cache_on(on(*memory_).device, on(*memory_).data);
    if (on.is_reference) return own;
    own.data = static_cast<std::byte*>(own.data) - unused_pages_ * page_bytes();
    own.pages += unused_pages_;
    return own;
  }
  [[nodiscard]] int64_t page_bytes() const {
    return static_cast<int64_t>(cache_on(test_.device()).bytes()) / pool_pages;
  }

  // Pages are in no order, and the entries after a sequence's last are -1.
  void lay_out_pages(bool is_huge) {
    const auto needed = [&](int64_t sequence) {
      return pages_for(past(sequence) + std::max(surplus_, lengths != nullptr ? 0 : sizes_.tokens));
    };
    pool_pages = test_.random.between(1, 3);
    for (int64_t sequence = 0; sequence < sizes_.sequences; ++sequence) pool_pages += needed(sequence);
    std::vector<int> order(pool_pages);
    std::iota(order.begin(), order.end(), 0);
    test_.random.shuffle(order);
    const int64_t width = pages_for(positions() + surplus_) + test_.random.pick({0, 0, 1, 70});
    auto next = order.begin();
    pages = &test_.ids("pages", {sizes_.sequences, width},
                       [&](int64_t i) { return i % width < needed(i / width) ? *next++ : -1; });
    type_ = test_.random.pick({CacheType::kF16, CacheType::kQ8_0});
    test_.note(fmt::format("cache: {} pages of {}, the longest past {}", pool_pages,
                           type_ == CacheType::kF16 ? "F16" : "Q8_0", sizes_.past));
    if (is_huge) test_.set_style(Style::kFar);
    memory_ = &test_.opaque("the cache", cache_on(test_.device()).bytes(), cache_on({DeviceKind::kReference}).bytes());
    if (!is_huge) return;
    test_.set_style(Style::kDense);
    unused_pages_ = Rig::kFar / page_bytes();
    test_.renumber(*pages, [&](double page) { return page < 0 ? page : page + static_cast<double>(unused_pages_); });
  }

  const Array& rows(const char* name, int64_t tokens, bool is_value, const std::function<int64_t(int64_t)>& start) {
    const int head_size = sizes_.head_size;
    const PerElement marks = [&](int64_t i) {
      const int64_t token = i / head_size / sizes_.kv_heads;
      return (start(token / tokens) + token % tokens) % head_size == i % head_size ? 127 / 128. : 0;
    };
    const PerElement value = contents_ == Contents::kCounting && is_value ? marks
                             : contents_ == Contents::kAny                ? test_.normal()
                                                                          : exact_numbers(test_, head_size);
    return test_.array(name, Role::kOrderedInput, test_.float_type(),
                       {sizes_.sequences, tokens, sizes_.kv_heads, head_size}, value);
  }

  // An error in a score is a relative error in a probability. Values are independent, so such errors move a result
  // in proportion to its row's size, and where one key leads, to its own.
  [[nodiscard]] Vector result_deviations() const {
    const size_t head_size = sizes_.head_size;
    // Query and key are rounded to F16, and so are probability and value. Two Q8_0 caches may round apart.
    const bool rounds_apart = type_ == CacheType::kQ8_0 && contents_ == Contents::kAny;
    const double pair_variance = 2 * kHalfNoise * kHalfNoise + (rounds_apart ? 2 * kByteNoise * kByteNoise : 0);
    const double alibi_error = options.alibi_max_bias != 0 ? kUnitError * static_cast<double>(positions()) : 0;
    // A short head is mostly the peak of its block, and says little about the size of its own row.
    const bool is_short = head_size < kBlock;
    const double key_size = is_short ? 4 : 1;
    Vector deviations;
    for (size_t row = 0; row < out->expected.size(); row += head_size) {
      const auto query = std::span(queries->given).subspan(row, head_size);
      const auto result = std::span(out->expected).subspan(row, head_size);
      const double score_variance = std::pow(scale() * key_size, 2) * reference::dot(query, query);
      const double size = std::sqrt(reference::dot(result, result) / static_cast<double>(head_size));
      // Probabilities under 2^-24 of the highest are lost in F16.
      const double lost = size == 0 ? 0 : kUnitError * 16;
      const double noise = 1.5 * std::sqrt(pair_variance * (1 + score_variance)) + alibi_error;
      for (const double element : result) {
        deviations.push_back(noise * std::hypot(is_short && size > 0 ? key_size : size, element) + lost);
      }
    }
    return deviations;
  }

  Case& test_;
  Sizes sizes_;
  Contents contents_;
  int64_t surplus_;
  CacheType type_ = CacheType::kF16;
  int64_t unused_pages_ = 0;  // that come first in the device's cache
  const Array *memory_ = nullptr, *cuts_ = nullptr;
  std::array<const Array*, 2> past_{}, new_{};  // keys and values
};

// The mask's rows are hidden whole, or up to a point, and here and there.
void add_mask(Case& test, Scene& scene, const Sizes& sizes, double deviation) {
  Random& random = test.random;
  const int64_t width = std::max<int64_t>(2, scene.positions() + random.pick({0, 0, 7, -3}));
  Shape shape = random.narrower({sizes.sequences, scene.heads(), sizes.tokens, width});
  if (shape.rank == 0 || shape.elements() > 400'000) shape = {width};
  int64_t hidden = 0;
  scene.mask = &test.input("mask", with_columns(shape, width), [&](int64_t i) -> double {
    if (i % width == 0) hidden = random.pick<int64_t>({0, 0, 0, 0, width, random.between(0, width)});
    return i % width < hidden || random.one_in(8) ? -INFINITY : deviation * random.normal();
  });
}

void check_attention(Case& test, const Sizes& sizes, Contents contents) {
  Random& random = test.random;
  const bool is_plain = random.one_in(3);
  const auto sometimes = [&](int one_in) { return !is_plain && random.one_in(one_in); };
  Scene scene(test, sizes, contents, sometimes(4));
  AttentionOptions& options = scene.options;
  options.causal = !sometimes(3);
  if (sometimes(3)) options.window = random.size(scene.positions() + 1);
  if (sometimes(3)) add_mask(test, scene, sizes, contents == Contents::kCounting ? 0 : 1);
  if (contents != Contents::kCounting) {
    // The second takes scores past the range of exp.
    if (sometimes(4)) options.scale = random.pick({0.5F, 30.F}) / std::sqrt(static_cast<float>(sizes.head_size));
    if (sometimes(4)) options.soft_cap = random.pick({2.F, 50.F});
    if (sometimes(4)) options.alibi_max_bias = 8;
    if (sometimes(4)) scene.sinks = &test.input("sinks", {scene.heads()}, test.normal(3, 3));
  }
  scene.check();
}

// Within what the reference can do in a few milliseconds.
Sizes random_sizes(Case& test, int head_size) {
  constexpr int64_t kKeyElements = 120'000, kTerms = 12'000'000;
  Random& random = test.random;
  const auto most = test.in_turn<int64_t>({1, 300, 8, 1, 70});
  Sizes sizes{.head_size = head_size, .tokens = random.one_in(50) ? 0 : random.between(most / 4 + 1, most)};
  const bool is_many = sizes.tokens > 64;
  sizes.kv_heads = is_many ? random.pick({1, 2}) : random.pick({1, 2, 3});
  sizes.group = is_many ? random.pick({1, 2, 3}) : random.pick({1, 2, 3, 4, 7, 8, 20});
  sizes.sequences = sizes.tokens > 8 ? random.pick({1, 1, 2}) : random.pick({1, 1, 2, 3, 9});
  const int64_t width = sizes.sequences * sizes.kv_heads * head_size;
  const int64_t room =
      std::min({kKeyElements / width, kTerms / (width * sizes.group * (sizes.tokens + 1)), int64_t{3000}});
  sizes.past = random.one_in(5) ? 0 : std::max(random.size(room), random.size(room));
  return sizes;
}

Contents random_contents(Case& test) {
  return test.random.pick({Contents::kAny, Contents::kExact, Contents::kExact, Contents::kCounting});
}

// Long enough to be split over blocks or threads.
void check_long_context(Case& test) {
  const auto sizes = test.in_turn<Sizes>({{128, 1, 4, 1, 1, 4095},
                                          {64, 1, 8, 2, 1, 5000},
                                          {64, 1, 2, 1, 3, 33'000},
                                          {256, 1, 1, 1, 1, 2048},
                                          {64, 1, 1, 1, 1100, 0},
                                          {128, 1, 3, 1, 40, 2500},
                                          {80, 2, 5, 1, 2, 3001}});
  check_attention(test, sizes, test.in_turn({Contents::kExact, Contents::kCounting}));
}

// The first 14 queries see no key.
void check_hidden_rows(Case& test) {
  const Sizes sizes{test.in_turn({64, 128, 80}), 2, 2, 1, test.in_turn({15, 90}), 0};
  Scene scene(test, sizes, Contents::kExact);
  scene.mask = &test.array("mask", Role::kOrderedInput, test.float_type(), {sizes.tokens},
                           [](int64_t key) { return key < 14 ? -INFINITY : 0; });
  scene.check();
}

void check_many_rows(Case& test) {
  Sizes sizes{4, 1, 1, 1, 1, 2};
  const bool has_many_heads = test.in_turn({true, false});
  if (has_many_heads) {
    sizes.kv_heads = 2, sizes.group = 300, sizes.sequences = 111;
  } else {
    sizes.tokens = kPastGridLimit;
  }
  Scene scene(test, sizes, Contents::kExact);
  scene.options.window = 5;
  scene.check();
}

// A page that is out of range spoils its own sequence alone.
void check_bad_page(Case& test) {
  const Sizes sizes{64, 2, 2, 3, test.in_turn({1, 80, 5}), 200};
  Scene scene(test, sizes, Contents::kExact);
  const int64_t bad = test.random.between(0, sizes.sequences - 1);
  test.spoil(*scene.pages, bad * scene.pages->shape[1], bad_id(test, *scene.pages, scene.pool_pages));
  const bool is_host = !is_gpu(test.device());
  if (is_host) test.run_spoilt([&](const Side& on) { scene.store(on); });
  const auto call = [&](const Side& on) {
    if (!is_host) scene.store(on);
    scene.attend(on);
  };
  if (!test.run_spoilt(call)) return;
  const int64_t elements = scene.out->shape.elements() / sizes.sequences;
  std::fill_n(&scene.out->expected[bad * elements], elements, NAN);
  scene.expect_right();
}

}  // namespace

void add_attention_properties(Properties& properties) {
  for (const int head_size : {64, 80, 96, 112, 128, 256}) {
    properties.push_back({"attention", fmt::format("head_size_{}", head_size), 30, [=](Case& test) {
                            const Sizes sizes = random_sizes(test, head_size);
                            check_attention(test, sizes, random_contents(test));
                          }});
  }
  properties.push_back({"attention", "any_head_size", 40, [](Case& test) {
                          const Sizes sizes = random_sizes(test, static_cast<int>(test.random.between(1, 256)));
                          check_attention(test, sizes, random_contents(test));
                        }});
  properties.push_back({"attention", "long_contexts", 14, check_long_context});
  properties.push_back({"attention", "hidden_rows", 6, check_hidden_rows});
  properties.push_back({"attention", "many_rows", 2, check_many_rows});
  properties.push_back({"attention", "huge_cache", 6, [](Case& test) {
                          test.set_style(Style::kDense);
                          check_attention(test, {64, 2, 2, 1, test.in_turn({1, 70}), 150, true}, Contents::kExact);
                        }});
  properties.push_back({"attention", "huge_strides", 4, [](Case& test) {
                          test.set_style(Style::kFar);
                          check_attention(test, {64, 3, 1, 2, test.in_turn({1, 70}), 150}, Contents::kExact);
                        }});
  properties.push_back({"attention", "bad_pages", 12, check_bad_page});
}

}  // namespace quern::test
