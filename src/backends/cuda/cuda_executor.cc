#include "backends/cuda/cuda_executor.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

#include "backends/cuda/decode/decode.h"
#include "backends/cuda/decode/timeline.h"
#include "backends/cuda/mailbox.h"
#include "backends/cuda/prefill/prefill_chain.h"
#include "backends/cuda/sampler.h"
#include "backends/cuda/wide/wide_chain.h"
#include "quern/error.h"

namespace quern::cuda {
namespace {

constexpr int kMaxStepTokens = 4096;

// What a group of sequences asks for, as the arrays that the kernels read.
struct Request {
  std::vector<TokenSlot> slots;
  std::vector<int32_t> pages;
  std::vector<AttentionTask> tasks;
  std::vector<int> rows;             // the tokens that need logits
  std::vector<float*> destinations;  // of each row on the host, or null
  std::vector<DrawTask> draws;
  std::vector<size_t> draw_rows;
  std::vector<TokenCount> seen;

  void clear() {
    const auto clear_all = [](auto&... arrays) { (arrays.clear(), ...); };
    clear_all(slots, pages, tasks, rows, destinations, draws, draw_rows, seen);
  }
};

class CudaExecutor final : public Executor {
 public:
  CudaExecutor(const Plan& plan, const ExecutorOptions& options, int device)
      : queue_(device),
        arena_(queue_.stream()),
        max_tokens_(static_cast<int>(std::clamp<int64_t>(int64_t{options.kv_pages} * kPageTokens, 1, kMaxStepTokens))),
        max_sequences_(std::clamp(options.kv_pages, 1, WideChain::kMaxTokens)),
        logit_rows_(std::max(max_sequences_, Operands::kBlockTokens)),
        model_(upload_model(plan, options.kv_pages, queue_, arena_)),
        batch_(allocate_batch()),
        sampler_(allocate_logits()),
        decode_(queue_, arena_, model_.stages, batch_, sampler_.logits, sampler_.stride),
        wide_(queue_, arena_, model_, max_sequences_),
        prefill_(queue_, arena_, model_, max_tokens_),
        answers_(allocate_pinned(max_tokens_ * sizeof(Token))) {
    if (timeline_path_ != nullptr) {
      timeline_ = arena_.zeros<uint64_t>(model_.stages.size() * queue_.multiprocessors() * kMoments);
      decode_.record_timeline(timeline_);
    }
    queue_.wait();
  }

  [[nodiscard]] int max_step_tokens() const override { return max_tokens_; }

  // A sequence's own length picks its kernels, so its results don't depend on the rest of the batch.
  void step(std::span<SequenceStep> batch) override {
    const Launch launch({DeviceKind::kCuda, queue_.device()}, {queue_.stream()});
    group_.clear();
    for (SequenceStep& sequence : batch) {
      if (sequence.tokens.size() == 1) group_.push_back(&sequence);
      if (std::ssize(group_) == max_sequences_) run_group(launch, true);
    }
    run_group(launch, true);
    for (SequenceStep& sequence : batch) {
      if (sequence.tokens.size() > 1) group_.push_back(&sequence);
    }
    run_group(launch, false);
  }

 private:
  Batch allocate_batch() {
    const size_t tokens = max_tokens_;
    return {.residual = arena_.zeros<float>(tokens * model_.residual_stride()),
            .residual_stride = model_.residual_stride(),
            .rotations = arena_.zeros<float2>(tokens * model_.rotations),
            .rotation_stride = model_.rotations};
  }

  DrawArguments allocate_logits() {
    const int stride = model_.output().matrix.row_tiles * kTileRows;
    return {.logits = arena_.zeros<float>(static_cast<size_t>(logit_rows_) * stride),
            .stride = stride,
            .vocabulary = model_.vocabulary};
  }

  [[nodiscard]] Token* answer(size_t index) const { return reinterpret_cast<Token*>(answers_.get()) + index; }

  void add_to_request(const SequenceStep& sequence, Token* answer, bool is_decode) {
    Request& request = request_;
    const int tokens = static_cast<int>(sequence.tokens.size()), first_token = static_cast<int>(request.slots.size());
    for (int i = 0; i < tokens; ++i) {
      request.slots.push_back(
          {sequence.tokens[i], sequence.position + i, static_cast<int>(request.pages.size()), i + 1 == tokens});
    }
    const auto pages = sequence.pages.first(divide_up(sequence.position + tokens, kPageTokens));
    request.pages.insert(request.pages.end(), pages.begin(), pages.end());
    if (!is_decode) prefill_.add_tasks(first_token, tokens, request.tasks);

    const int wanted = static_cast<int>(sequence.logits.size() / model_.vocabulary);
    const int rows = std::max(wanted, is_decode || sequence.draw ? 1 : 0);
    for (int i = 0; i < rows; ++i) {
      request.rows.push_back(first_token + tokens - rows + i);
      request.destinations.push_back(wanted > 0 ? &sequence.logits[static_cast<size_t>(i) * model_.vocabulary]
                                                : nullptr);
    }
    if (!sequence.draw) return;
    const Draw& draw = *sequence.draw;
    request.draw_rows.push_back(request.rows.size() - 1);
    request.draws.push_back({draw.sampling, draw.position, static_cast<int>(request.draw_rows.back() % logit_rows_),
                             static_cast<int>(request.seen.size()), static_cast<int>(draw.seen.size()), answer});
    request.seen.insert(request.seen.end(), draw.seen.begin(), draw.seen.end());
  }

  void run_group(const Launch& launch, bool is_decode) {
    if (group_.empty()) return;
    request_.clear();
    for (size_t i = 0; i < group_.size(); ++i) add_to_request(*group_[i], answer(i), is_decode);
    const AttentionTask* tasks = nullptr;
    const int* rows = nullptr;
    std::tie(batch_.slots, batch_.pages, tasks, rows, sampler_.tasks, sampler_.seen) = mailbox_.send(
        queue_, request_.slots, request_.pages, request_.tasks, request_.rows, request_.draws, request_.seen);
    batch_.tokens = static_cast<int>(request_.slots.size());

    embed(launch, model_.embeddings, batch_);
    if (is_decode && batch_.tokens <= (model_.has_experts ? 1 : kMaxDecodeTokens)) {
      decode();
    } else if (is_decode) {
      wide_.run(launch, batch_, request_.slots, sampler_.logits, sampler_.stride);
      deliver(0, request_.rows.size());
      queue_.wait();
    } else {
      prefill(launch, {tasks, request_.tasks.size()}, {rows, request_.rows.size()});
    }
    for (size_t i = 0; i < group_.size(); ++i) {
      if (group_[i]->draw) group_[i]->drawn = *answer(i);
    }
    group_.clear();
  }

  void decode() {
    decode_.launch(batch_, request_.slots);
    deliver(0, request_.rows.size());
    queue_.mark();
    decode_.clear();
    queue_.wait_for_mark();
    if (timeline_ != nullptr) write_timeline(timeline_path_, timeline_, model_.stages, queue_.multiprocessors());
  }

  void prefill(const Launch& launch, std::span<const AttentionTask> tasks, std::span<const int> rows) {
    prefill_.run(launch, batch_, tasks);
    for (size_t first = 0; first < rows.size(); first += logit_rows_) {
      const size_t end = std::min(first + logit_rows_, rows.size());
      prefill_.write_logits(launch, batch_, rows.subspan(first, end - first), sampler_.logits, sampler_.stride);
      deliver(first, end);
    }
    queue_.wait();
  }

  // Copies out and draws from the request's rows that are on the device now. A draw spoils its row, so it comes last.
  void deliver(size_t first, size_t end) {
    for (size_t row = first; row < end; ++row) {
      if (request_.destinations[row] == nullptr) continue;
      check(cudaMemcpyAsync(request_.destinations[row], sampler_.logits + (row - first) * sampler_.stride,
                            model_.vocabulary * sizeof(float), cudaMemcpyDeviceToHost, queue_.stream()),
            "reading logits");
    }
    const auto draws_before = [&](size_t row) {
      return std::ranges::lower_bound(request_.draw_rows, row) - request_.draw_rows.begin();
    };
    DrawArguments arguments = sampler_;
    arguments.tasks += draws_before(first);
    draw_tokens(queue_, arguments, static_cast<int>(draws_before(end) - draws_before(first)));
  }

  Queue queue_;
  Arena arena_;
  int max_tokens_;
  int max_sequences_;  // that decode together; each has a page of its own
  int logit_rows_;     // on the device at a time
  DeviceModel model_;
  Batch batch_;
  DrawArguments sampler_;
  DecodeKernel decode_;
  WideChain wide_;
  PrefillChain prefill_;
  PinnedMemory answers_;  // the sampler writes here directly
  Mailbox mailbox_;
  std::vector<SequenceStep*> group_;
  Request request_;
  const char* timeline_path_ = std::getenv("QUERN_CUDA_TIMELINE");
  uint64_t* timeline_ = nullptr;
};

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties");
  return properties;
}

}  // namespace

int device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

std::string device_name(int device) { return properties_of(device).name; }

std::optional<std::string> obstacle(int device, const Plan* plan) {
  const cudaDeviceProp properties = properties_of(device);
  if (properties.major != 9) {
    return fmt::format("its kernels need compute capability 9.0 (H100, H200), not {}.{}", properties.major,
                       properties.minor);
  }
  return plan != nullptr ? plan_obstacle(*plan) : std::nullopt;
}

size_t free_memory(int device) {
  size_t free = 0, total = 0;
  const Launch current({DeviceKind::kCuda, device}, {});
  check(cudaMemGetInfo(&free, &total), "reading the GPU's free memory");
  return free;
}

std::unique_ptr<Executor> compile(const Plan& plan, const ExecutorOptions& options, int device) {
  if (const auto reason = obstacle(device, &plan)) throw Error(fmt::format("CUDA can't run this model: {}", *reason));
  const Launch current({DeviceKind::kCuda, device}, {});
  return std::make_unique<CudaExecutor>(plan, options, device);
}

}  // namespace quern::cuda
