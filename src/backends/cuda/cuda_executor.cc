#include "backends/cuda/cuda_executor.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "backends/cuda/decode/decode.h"
#include "backends/cuda/decode/timeline.h"
#include "backends/cuda/form.h"
#include "backends/cuda/mailbox.h"
#include "backends/cuda/prefill/prefill_chain.h"
#include "backends/cuda/request.h"
#include "backends/cuda/wide/wide_chain.h"
#include "quern/error.h"

namespace quern::cuda {
namespace {

constexpr int kMaxStepTokens = 4096;

// What a request needs for as long as the device works on it.
struct Turn {
  explicit Turn(int sequences) : memory(allocate_pinned(sequences * sizeof(Token))) {}

  // The sampler writes here directly.
  [[nodiscard]] Token* answers() const { return reinterpret_cast<Token*>(memory.get()); }

  PinnedMemory memory;
  Mailbox mailbox;
  Mark end;
};

class CudaExecutor final : public Executor {
 public:
  CudaExecutor(const Plan& plan, const ExecutorOptions& options, int device)
      : queue_(device),
        arena_(queue_.stream()),
        max_tokens_(static_cast<int>(std::clamp<int64_t>(int64_t{options.kv_pages} * kPageTokens, 1, kMaxStepTokens))),
        wide_tokens_(std::clamp(options.kv_pages, kLongestShort, WideChain::kMaxTokens)),
        logit_rows_(std::max(wide_tokens_, Operands::kBlockTokens)),
        model_(upload_model(plan, options, queue_, arena_)),
        sampler_(allocate_logits()),
        batch_(allocate_batch()),
        decode_(queue_, arena_, model_, batch_, sampler_),
        wide_(queue_, arena_, model_, wide_tokens_),
        prefill_(queue_, arena_, model_, max_tokens_),
        turn_(max_tokens_),
        other_turn_(max_tokens_) {
    if (timeline_path_ != nullptr) {
      timeline_ = arena_.zeros<uint64_t>(model_.stages.size() * queue_.multiprocessors() * kMoments);
      decode_.record_timeline(timeline_);
    }
    queue_.wait();
  }
  CudaExecutor(const CudaExecutor&) = delete;
  CudaExecutor& operator=(const CudaExecutor&) = delete;
  // A step that was started ahead may still run.
  ~CudaExecutor() override { cudaStreamSynchronize(queue_.stream()); }

  [[nodiscard]] int max_step_tokens() const override { return max_tokens_; }

  void step(std::span<SequenceStep> batch) override {
    const Launch launch({DeviceKind::kCuda, queue_.device()}, {queue_.stream()});
    const bool continues = std::ranges::all_of(batch, &SequenceStep::continues) && timeline_ == nullptr;
    for (const Length length : {Length::kOneToken, Length::kShort, Length::kLong}) {
      size_t tokens = 0;
      group_.clear();
      for (SequenceStep& sequence : batch) {
        if (length_of(sequence) != length) continue;
        if (length != Length::kLong && std::cmp_greater(tokens + sequence.tokens.size(), wide_tokens_)) {
          run(launch, false);
          group_.clear();
          tokens = 0;
        }
        group_.push_back(&sequence);
        tokens += sequence.tokens.size();
      }
      if (!group_.empty()) run(launch, continues && group_.size() == batch.size());
    }
  }

 private:
  DrawArguments allocate_logits() {
    const int stride = model_.output().matrix.row_tiles * kTileRows;
    return {.logits = arena_.zeros<float>(static_cast<size_t>(logit_rows_) * stride),
            .stride = stride,
            .vocabulary = model_.vocabulary,
            .states = arena_.zeros<DrawState>(logit_rows_),
            .drawn = arena_.zeros<Token>(max_tokens_)};
  }

  Batch allocate_batch() {
    const size_t tokens = max_tokens_;
    return {.drawn = sampler_.drawn,
            .residual = arena_.zeros<float>(tokens * model_.residual_stride()),
            .residual_stride = model_.residual_stride(),
            .rotations = arena_.zeros<float2>(tokens * model_.rotations),
            .rotation_stride = model_.rotations};
  }

  // If the group continues, its next step is queued before this one ends, so the device never waits for the host.
  // Should the caller then want another, that one has only written to the cache past the ends of its sequences.
  void run(const Launch& launch, bool continues) {
    request_.describe(group_, model_.vocabulary, logit_rows_);
    std::swap(turn_, other_turn_);
    if (!std::exchange(is_ahead_, false) || request_ != ahead_) start(launch, request_, turn_);
    const bool runs_ahead = continues && request_.can_continue();
    if (runs_ahead) {
      ahead_ = request_;
      ahead_.continue_with_drawn();
      start(launch, ahead_, other_turn_);
    }
    turn_.end.wait();
    for (size_t i = 0; i < group_.size(); ++i) {
      if (group_[i]->draw) group_[i]->drawn = turn_.answers()[i];
      if (runs_ahead) ahead_.slots[i].token = turn_.answers()[i];
    }
    is_ahead_ = runs_ahead;
    if (timeline_ != nullptr && request_.length == Length::kOneToken)
      write_timeline(timeline_path_, timeline_, model_.stages, queue_.multiprocessors());
  }

  void start(const Launch& launch, const Request& request, Turn& turn) {
    turn.end.wait();  // for a step that was started ahead in vain
    batch_.tokens = static_cast<int>(request.slots.size());
    sampler_.answers = turn.answers();
    if (request.length != Length::kOneToken) {
      prefill(launch, request, turn.mailbox);
    } else if (decode_.takes(batch_.tokens) && !request.wants_logits()) {
      std::tie(batch_.pages, sampler_.seen) = turn.mailbox.send(queue_, request.pages, request.seen);
      decode_.launch(batch_, request.slots, sampler_, request.draws);
    } else {
      decode_and_deliver(launch, request, turn.mailbox);
    }
    turn.end.set(queue_);
  }

  void decode_and_deliver(const Launch& launch, const Request& request, Mailbox& mailbox) {
    const DrawTask* draws = nullptr;
    std::tie(batch_.slots, batch_.pages, draws, sampler_.seen) =
        mailbox.send(queue_, request.slots, request.pages, request.draws, request.seen);
    if (decode_.takes(batch_.tokens)) {
      decode_.launch(batch_, request.slots, sampler_, {});
    } else {
      embed(launch, model_.embeddings, batch_);
      wide_.run(launch, batch_, request.slots, sampler_.logits, sampler_.stride);
    }
    deliver(launch, request, draws, 0, request.rows.size());
  }

  void prefill(const Launch& launch, const Request& request, Mailbox& mailbox) {
    const std::vector<AttentionTask> host_tasks = prefill_.tasks_for(request.slots);
    const AttentionTask* tasks = nullptr;
    const DrawTask* draws = nullptr;
    const int* rows = nullptr;
    std::tie(batch_.slots, batch_.pages, tasks, rows, draws, sampler_.seen) =
        mailbox.send(queue_, request.slots, request.pages, host_tasks, request.rows, request.draws, request.seen);
    embed(launch, model_.embeddings, batch_);
    if (request.length == Length::kShort) {
      wide_.run_prompts(launch, batch_, prefill_, {tasks, host_tasks.size()});
    } else {
      prefill_.run(launch, batch_, {tasks, host_tasks.size()});
    }
    for (size_t first = 0; first < request.rows.size(); first += logit_rows_) {
      const size_t end = std::min(first + logit_rows_, request.rows.size());
      prefill_.write_logits(launch, batch_, {rows + first, end - first}, sampler_.logits, sampler_.stride);
      deliver(launch, request, draws, first, end);
    }
  }

  // Copies out and draws from the request's rows that are on the device now. A draw spoils its row, so it comes last.
  void deliver(const Launch& launch, const Request& request, const DrawTask* draws, size_t first, size_t end) {
    for (size_t row = first; row < end; ++row) {
      if (request.destinations[row] == nullptr) continue;
      check(cudaMemcpyAsync(request.destinations[row], sampler_.logits + (row - first) * sampler_.stride,
                            model_.vocabulary * sizeof(float), cudaMemcpyDeviceToHost, queue_.stream()),
            "reading logits");
    }
    const auto first_draw_from = [&](size_t row) {
      return draws + (std::ranges::lower_bound(request.draw_rows, row) - request.draw_rows.begin());
    };
    draw_tokens(launch, sampler_, {first_draw_from(first), first_draw_from(end)});
  }

  Queue queue_;
  Arena arena_;
  int max_tokens_;
  int wide_tokens_;  // no more sequences can decode together than there are pages
  int logit_rows_;   // on the device at a time
  DeviceModel model_;
  DrawArguments sampler_;
  Batch batch_;
  DecodeKernel decode_;
  WideChain wide_;
  PrefillChain prefill_;
  Turn turn_, other_turn_;
  std::vector<SequenceStep*> group_;
  Request request_;
  Request ahead_;  // what the other turn has started on, if `is_ahead_`
  bool is_ahead_ = false;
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
  if (properties.major < 8) {
    return fmt::format("its kernels need compute capability 8.0 or more, not {}.{}", properties.major,
                       properties.minor);
  }
  if (const Launch current({DeviceKind::kCuda, device}, {}); loaded_form() == Form::kNone) {
    return fmt::format("this build has no kernels for compute capability {}.{}; see QUERN_CUDA_ARCHITECTURES",
                       properties.major, properties.minor);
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
