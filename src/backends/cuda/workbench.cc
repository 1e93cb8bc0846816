#include "backends/workbench.h"

#include "backends/cuda/launch.h"
#include "backends/cuda/peak_kernels.h"

namespace quern::cuda {
namespace {

std::shared_ptr<CUevent_st> timed_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "creating an event");
  return {event, cudaEventDestroy};
}

class CudaWorkbench final : public Workbench {
 public:
  explicit CudaWorkbench(Device device) : queue_(device.index), launch_(device, {queue_.stream()}) {}

  [[nodiscard]] Stream stream() const override { return {queue_.stream()}; }

  Memory allocate(size_t bytes) override {
    const auto scratch = std::make_shared<Scratch>(launch_, bytes);
    return {scratch, scratch->data()};
  }

  void copy(void* to, const void* from, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue_.stream()), "copying");
  }

  void wait() override { queue_.wait(); }

  std::function<double()> record(std::function<void()> work) override {
    const auto start = timed_event();
    const auto stop = timed_event();
    // Inside the graph, the events don't count the time that its launch takes.
    const auto mark = [&](cudaEvent_t event) {
      check(cudaEventRecordWithFlags(event, queue_.stream(), cudaEventRecordExternal), "recording an event");
    };
    const auto graph = capture([&] { mark(start.get()), work(), mark(stop.get()); });
    return [this, graph, start, stop] {
      check(cudaGraphLaunch(graph.get(), queue_.stream()), "launching a graph");
      wait();
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "timing a graph");
      return milliseconds / 1e3;
    };
  }

  void stream_copy(std::byte* to, const std::byte* from, size_t bytes) override { sweep(launch_, to, from, bytes); }
  void stream_read(const std::byte* from, size_t bytes) override { sweep(launch_, nullptr, from, bytes); }
  double multiply(bool /*is_quantized*/) override { return saturate_tensor_cores(launch_); }

 private:
  std::shared_ptr<CUgraphExec_st> capture(const std::function<void()>& work) {
    check(cudaStreamBeginCapture(queue_.stream(), cudaStreamCaptureModeGlobal), "capturing a graph");
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();  // the capture must end first
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(queue_.stream(), &graph);
    const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
    if (failure) {
      cudaGetLastError();
      std::rethrow_exception(failure);
    }
    check(status, "capturing a graph");
    cudaGraphExec_t instance = nullptr;
    check(cudaGraphInstantiateWithFlags(&instance, graph, 0), "preparing a graph");
    return {instance, cudaGraphExecDestroy};
  }

  Queue queue_;
  Launch launch_;
};

}  // namespace

std::unique_ptr<Workbench> open_workbench(Device device) { return std::make_unique<CudaWorkbench>(device); }

}  // namespace quern::cuda
