#pragma once

#include <array>
#include <atomic>
#include <exception>

#include "comm/core/subgroup.h"

namespace sgang::comm {

// A rank's part in one named operation.
struct NamedOperation {
  NamedRequest request;
  std::vector<void*> data;  // of each tensor
  cuda::Event ready;        // for tensors on a device: the work that they follow

  // Nothing below may be read until this is true.
  std::atomic<bool> finished = false;
  std::exception_ptr error;
  Match match;
  // What an allgather or alltoall has collected, for each tensor. The others work in place.
  std::vector<Buffer> results;
  std::vector<cuda::Memory> memory;

  Buffer buffer(size_t index) const {
    const TensorSpec& tensor = request.tensors[index];
    return {data[index], tensor.count(), tensor.type, tensor.memory};
  }
};

// Moves the data of operations that have been matched. Every member of an operation is given it in
// the same batch, and the batches come in one order for all. It owns buffers that operations use,
// so after Broken it must outlive the communicator.
class NamedRunner {
 public:
  NamedRunner(Communicator& communicator, cuda::Device* device)
      : communicator_(communicator), device_(device) {}

  // An operation on zeros, for a rank that has joined.
  std::shared_ptr<NamedOperation> stand_in(NamedRequest request);
  void run(std::span<const std::shared_ptr<NamedOperation>> batch);

 private:
  struct Summand {
    Buffer buffer;
    const NamedRequest* request;
  };
  struct Area {
    cuda::Memory memory;
    size_t bytes = 0;
  };
  using Areas = std::array<Area, 2>;  // on the host and the device

  void run_among(Subgroup& members, const std::vector<NamedOperation*>& operations);
  void run_tensor(Subgroup& members, NamedOperation& operation, size_t index);
  Subgroup::Parts make_result(NamedOperation& operation, size_t index, size_t members);
  void allreduce_together(Subgroup& members, std::span<const Summand> summands);

  void copy(const Buffer& to, const void* from);
  void scale(const Buffer& buffer, double factor, size_t divisor = 1);
  void scale_result(const Buffer& buffer, const NamedRequest& request, size_t members);
  void* room(Areas& areas, size_t bytes, Memory memory);
  cuda::Memory allocate_result(size_t bytes, Memory memory);
  void* stream();

  Communicator& communicator_;
  cuda::Device* device_;
  cuda::Stream stream_;
  Areas packed_;
  Areas arrived_;
  std::vector<Area> device_results_;  // kept, since to allocate or free there stops the device
};

}  // namespace sgang::comm
