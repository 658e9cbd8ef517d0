#pragma once

// One GPU. Its implementation is a module that is loaded when a GPU is first wanted, so nothing
// here needs CUDA to build or to start.

#include <memory>
#include <stdexcept>
#include <string>

#include "cuda/api/elements.h"

namespace sgang::cuda {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Each owns its resource, and must not outlive its device. A null stream is the default one.
using Memory = std::shared_ptr<void>;
using Stream = std::shared_ptr<void>;
using Event = std::shared_ptr<void>;

// The calls that take a stream only queue their work there.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  // Makes it this thread's, for other libraries that use CUDA.
  virtual void activate() = 0;

  virtual Memory allocate(size_t bytes) = 0;
  // On the host, locked so that the device can reach it.
  virtual Memory allocate_pinned(size_t bytes) = 0;
  virtual Stream make_stream() = 0;
  virtual Event make_event() = 0;

  virtual void record(const Event& event, void* stream) = 0;
  virtual bool reached(const Event& event) = 0;
  // Later work on the stream waits for the event.
  virtual void hold(void* stream, const Event& event) = 0;
  virtual void synchronize(void* stream) = 0;

  // From and to the host or the device.
  virtual void copy(void* to, const void* from, size_t bytes, void* stream) = 0;
  // to[i] = from[i] * scale, between real types. With one type, it may be in place.
  virtual void convert(void* to, DataType to_type, const void* from, DataType from_type,
                       size_t count, double scale, void* stream) = 0;
  virtual void reduce(void* into, const void* from, size_t count, DataType type,
                      Reduction reduction, void* stream) = 0;
  // See checksum.h. Both are on the device.
  virtual void checksum(uint64_t* sum, const void* data, size_t bytes, void* stream) = 0;
};

// `module` is the path of libsgang_cuda.so. These throw Error, saying what is missing.
int count_devices(const std::string& module);
std::unique_ptr<Device> open_device(const std::string& module, int index);

}  // namespace sgang::cuda

// What the module exports.
extern "C" int sgang_cuda_count();
extern "C" sgang::cuda::Device* sgang_cuda_open(int index);
