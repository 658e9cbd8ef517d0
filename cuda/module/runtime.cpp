#include <algorithm>

#include "cuda/module/check.h"
#include "cuda/module/kernels.h"

namespace sgang::cuda {
namespace {

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t as_event(const Event& event) { return static_cast<cudaEvent_t>(event.get()); }

class Runtime final : public Device {
 public:
  explicit Runtime(int index) : index_(index) { Runtime::activate(); }

  std::string name() const override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index_), "describe a GPU");
    return properties.name;
  }

  void activate() override { check(cudaSetDevice(index_), "use GPU " + std::to_string(index_)); }

  Memory allocate(size_t bytes) override {
    activate();
    void* data = nullptr;
    check(cudaMalloc(&data, std::max<size_t>(bytes, 1)),
          "allocate " + std::to_string(bytes) + " bytes");
    return {data, cudaFree};
  }

  Memory allocate_pinned(size_t bytes) override {
    activate();
    void* data = nullptr;
    check(cudaHostAlloc(&data, std::max<size_t>(bytes, 1), cudaHostAllocPortable),
          "lock " + std::to_string(bytes) + " bytes");
    return {data, cudaFreeHost};
  }

  Stream make_stream() override {
    activate();
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    return {stream, cudaStreamDestroy};
  }

  Event make_event() override {
    activate();
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    return {event, cudaEventDestroy};
  }

  void record(const Event& event, void* stream) override {
    activate();
    check(cudaEventRecord(as_event(event), as_stream(stream)), "record an event");
  }

  bool reached(const Event& event) override {
    const cudaError_t status = cudaEventQuery(as_event(event));
    if (status != cudaErrorNotReady) check(status, "finish its work");
    return status == cudaSuccess;
  }

  void hold(void* stream, const Event& event) override {
    activate();
    check(cudaStreamWaitEvent(as_stream(stream), as_event(event), 0), "order two streams");
  }

  void synchronize(void* stream) override {
    activate();
    check(cudaStreamSynchronize(as_stream(stream)), "finish its work");
  }

  void copy(void* to, const void* from, size_t bytes, void* stream) override {
    if (bytes == 0) return;
    activate();
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)), "copy");
  }

  void convert(void* to, DataType to_type, const void* from, DataType from_type, size_t count,
               double scale, void* stream) override {
    if (count == 0) return;
    activate();
    check(launch_convert(to, to_type, from, from_type, count, scale, as_stream(stream)), "convert");
  }

  void reduce(void* into, const void* from, size_t count, DataType type, Reduction reduction,
              void* stream) override {
    if (count == 0) return;
    activate();
    check(launch_reduce(into, from, count, type, reduction, as_stream(stream)), "reduce");
  }

  void checksum(uint64_t* sum, const void* data, size_t bytes, void* stream) override {
    activate();
    check(cudaMemsetAsync(sum, 0, sizeof *sum, as_stream(stream)), "clear memory");
    if (bytes > 0) check(launch_checksum(sum, data, bytes, as_stream(stream)), "make a checksum");
  }

 private:
  int index_;
};

}  // namespace
}  // namespace sgang::cuda

extern "C" int sgang_cuda_count() {
  int count = 0;
  sgang::cuda::check(cudaGetDeviceCount(&count), "find a GPU");
  return count;
}

extern "C" sgang::cuda::Device* sgang_cuda_open(int index) {
  return new sgang::cuda::Runtime(index);
}
