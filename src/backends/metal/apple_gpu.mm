// All that touches Metal itself. It is compiled with automatic reference counting.
#import <Metal/Metal.h>
#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <utility>

#include "backends/metal/gpu.h"
#include "backends/metal/kernels/arguments.h"
#include "quern/error.h"

namespace quern::metal {
namespace {

std::string text_of(NSError* error) { return error != nil ? error.localizedDescription.UTF8String : "no reason given"; }

class AppleGpu final : public Gpu {
 public:
  explicit AppleGpu(id<MTLDevice> device) : device_(device), queue_([device newCommandQueue]) {
    if (queue_ == nil) throw Error("Metal gave no command queue");
  }

  [[nodiscard]] std::string name() const override {
    @autoreleasepool {
      return device_.name.UTF8String;
    }
  }

  [[nodiscard]] size_t free_memory() const override {
    const size_t most = device_.recommendedMaxWorkingSetSize;
    return most - std::min<size_t>(most, device_.currentAllocatedSize);
  }

  void submit(Work work, void* queue) override {
    const std::lock_guard lock(mutex_);
    @autoreleasepool {
      // An encoder must be ended, so all that may throw comes before it.
      std::vector<id<MTLComputePipelineState>> pipelines;
      pipelines.reserve(work.dispatches.size());
      for (const Dispatch& dispatch : work.dispatches) pipelines.push_back(pipeline_for(dispatch));

      id<MTLCommandBuffer> commands = [(queue != nullptr ? (__bridge id<MTLCommandQueue>)queue : queue_) commandBuffer];
      id<MTLComputeCommandEncoder> encoder = [commands computeCommandEncoderWithDispatchType:MTLDispatchTypeSerial];
      if (encoder == nil) throw Error("Metal gave no command encoder");
      // Kernels reach buffers through addresses in their arguments, which Metal doesn't look into.
      for (const auto& buffer : work.buffers) {
        [encoder useResource:(__bridge id<MTLBuffer>)buffer->handle usage:MTLResourceUsageRead | MTLResourceUsageWrite];
      }
      for (size_t i = 0; i < pipelines.size(); ++i) {
        const Dispatch& dispatch = work.dispatches[i];
        [encoder setComputePipelineState:pipelines[i]];
        [encoder setBytes:dispatch.arguments.data() length:dispatch.arguments.size() atIndex:0];
        [encoder setBytes:&dispatch.groups length:sizeof dispatch.groups atIndex:1];
        [encoder setThreadgroupMemoryLength:dispatch.group_bytes atIndex:0];
        [encoder dispatchThreadgroups:MTLSizeMake(dispatch.grid_width, dispatch.grid_height, 1)
                threadsPerThreadgroup:MTLSizeMake(dispatch.threads, 1, 1)];
      }
      [encoder endEncoding];
      Queue& own = queues_[queue];
      own.running.push_back({commands, std::move(work.buffers)});
      [commands commit];
      own.retire_finished();
    }
  }

  void wait(void* queue) override {
    std::unique_lock lock(mutex_);
    std::vector<id<MTLCommandBuffer>> running;
    for (const Submitted& submitted : queues_[queue].running) running.push_back(submitted.commands);
    lock.unlock();
    @autoreleasepool {
      for (id<MTLCommandBuffer> commands : running) [commands waitUntilCompleted];
      lock.lock();
      queues_[queue].retire_finished();
    }
    const std::string failure = std::exchange(queues_[queue].failure, {});
    if (!failure.empty()) throw Error(fmt::format("the GPU failed: {}", failure));
  }

 private:
  struct Submitted {
    id<MTLCommandBuffer> commands;
    std::vector<std::shared_ptr<const Buffer>> buffers;
  };

  struct Queue {
    std::deque<Submitted> running;
    std::string failure;  // the first since the last wait

    void retire_finished() {
      for (; !running.empty() && running.front().commands.status >= MTLCommandBufferStatusCompleted;
           running.pop_front()) {
        id<MTLCommandBuffer> commands = running.front().commands;
        if (commands.status == MTLCommandBufferStatusError && failure.empty()) failure = text_of(commands.error);
      }
    }
  };

  std::shared_ptr<const Buffer> new_buffer(size_t bytes) override {
    id<MTLBuffer> buffer = nil;
    if (bytes <= device_.maxBufferLength)
      buffer = [device_ newBufferWithLength:bytes options:MTLResourceStorageModeShared];
    if (buffer == nil) {
      throw Error(fmt::format("out of memory: can't allocate {} MiB, and a buffer holds at most {}", bytes >> 20,
                              device_.maxBufferLength >> 20));
    }
    struct Owner {
      id<MTLBuffer> buffer;
      Buffer view;
    };
    @autoreleasepool {  // asking for the contents puts the buffer in it
      const auto owner = std::make_shared<Owner>(
          Owner{buffer, {static_cast<std::byte*>(buffer.contents), bytes, buffer.gpuAddress, (__bridge void*)buffer}});
      return {owner, &owner->view};
    }
  }

  // A format's library is compiled when it is first needed. macOS caches the results.
  id<MTLLibrary> library_for(const std::string& format) {
    if (const auto found = libraries_.find(format); found != libraries_.end()) return found->second;
    MTLCompileOptions* options = [MTLCompileOptions new];
    options.languageVersion = MTLLanguageVersion3_0;
    // Masks are -infinity and faults are NaN. From macOS 15 this has a newer name, and still sets both of its options.
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
    options.fastMathEnabled = NO;
#pragma clang diagnostic pop
    const std::string source =
        format.empty() ? kLibrarySource : fmt::format("#define QUERN_BLOCK {}\n{}", format, kFormatLibrarySource);
    NSError* error = nil;
    id<MTLLibrary> library = [device_ newLibraryWithSource:@(source.c_str()) options:options error:&error];
    if (library == nil) throw Error(fmt::format("Metal can't compile the kernels: {}", text_of(error)));
    return libraries_[format] = library;
  }

  id<MTLComputePipelineState> pipeline_for(const Dispatch& dispatch) {
    const std::string name = dispatch.kernel.entry();
    id<MTLComputePipelineState> pipeline = pipelines_[name];
    if (pipeline == nil) {
      id<MTLFunction> function = [library_for(std::string(dispatch.kernel.format)) newFunctionWithName:@(name.c_str())];
      if (function == nil) throw Error(fmt::format("there is no kernel {}", name));
      NSError* error = nil;
      pipeline = [device_ newComputePipelineStateWithFunction:function error:&error];
      if (pipeline == nil) throw Error(fmt::format("Metal can't compile {}: {}", name, text_of(error)));
      pipelines_[name] = pipeline;
    }
    if (pipeline.threadExecutionWidth != msl::kLanes ||
        std::cmp_less(pipeline.maxTotalThreadsPerThreadgroup, dispatch.threads)) {
      throw Error(fmt::format("{} needs {} threads in simdgroups of {}, but the GPU has {} in simdgroups of {}", name,
                              dispatch.threads, msl::kLanes, pipeline.maxTotalThreadsPerThreadgroup,
                              pipeline.threadExecutionWidth));
    }
    return pipeline;
  }

  id<MTLDevice> device_;
  id<MTLCommandQueue> queue_;
  std::mutex mutex_;
  std::map<std::string, id<MTLLibrary>> libraries_;
  std::map<std::string, id<MTLComputePipelineState>> pipelines_;
  std::map<void*, Queue> queues_;
};

}  // namespace

std::unique_ptr<Gpu> open_apple_gpu() {
  @autoreleasepool {
    // Apple7, the M1, brought simdgroup matrices. Metal 3 brought buffers' addresses.
    for (id<MTLDevice> device in MTLCopyAllDevices()) {
      if ([device supportsFamily:MTLGPUFamilyApple7] && [device supportsFamily:MTLGPUFamilyMetal3]) {
        return std::make_unique<AppleGpu>(device);
      }
    }
  }
  throw Error("no Apple GPU of the M1's family or later was found");
}

}  // namespace quern::metal
