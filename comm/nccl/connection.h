#pragma once

#include <nccl.h>

#include <future>
#include <mutex>
#include <span>

#include "comm/core/communicator.h"

namespace sgang::comm::nccl {

// Loads NCCL, or throws InputError.
void load();
ncclUniqueId make_id();

// One of NCCL's communicators. It does not block, which is what makes it safe to abort at any
// moment. Until one of its calls has settled, the only others that it takes are to ask after that
// one and to abort. Any thread may use it. Once it has failed or been aborted, it throws Broken.
class Connection {
 public:
  // On the current GPU.
  Connection(const ncclUniqueId& id, int rank, int size);
  // When this returns, no kernel of NCCL's is running.
  ~Connection();

  bool settled();
  // As one group, on buffers that are on the GPU. They are on the stream once it has settled.
  void enqueue(std::span<const Operation> operations, void* stream);
  // Does not wait.
  void abort();

 private:
  ncclResult_t call(const Operation& operation, cudaStream_t stream) const;
  void require_open() const;

  int rank_;
  int size_;
  ncclResult_t first_result_ = ncclSuccess;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  std::future<void> aborted_;
};

}  // namespace sgang::comm::nccl
