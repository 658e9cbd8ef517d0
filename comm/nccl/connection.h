#pragma once

#include <nccl.h>

#include <future>
#include <thread>
#include <vector>

#include "comm/core/communicator.h"
#include "cuda/api/device.h"

namespace sgang::comm::nccl {

// Loads NCCL, or throws InputError.
void load();
ncclUniqueId make_id();

// One of NCCL's communicators. Any thread may use it, and no call waits. Once it has failed or been
// aborted, it throws.
//
// All of NCCL's calls are made by one thread that it owns: ending a communicator blocks, and before
// 2.27 NCCL keeps the state of a call with the thread that made it.
class Connection {
 public:
  Connection(cuda::Device& device, const ncclUniqueId& id, int rank, int size);
  // When this returns, no kernel of NCCL's is running.
  ~Connection();

  // Whether it has been set up, and what was enqueued is on its stream.
  bool settled();
  // As one group, on buffers that are on the GPU. Only when it has settled.
  void enqueue(std::vector<Operation> operations, void* stream);
  void abort();

 private:
  class Caller;
  std::shared_ptr<Caller> caller_;
  std::future<void> ended_;
  std::thread thread_;
};

}  // namespace sgang::comm::nccl
