#pragma once

#include <span>

#include "cuda/api/compute.h"

namespace sgang::cuda {

// Copies between the host and a Compute that do not wait for its queue to empty, so that a GPU has
// work while the host prepares more.
class Transfers {
 public:
  explicit Transfers(Compute& compute) : compute_(compute) {}

  // After the work before it. The host's side is finished with when it returns.
  void upload(void* to, const void* from, size_t bytes);
  template <typename T>
  T* upload(Array<T>& to, std::span<const std::type_identity_t<T>> values) {
    upload(to.reserve(values.size()), values.data(), values.size_bytes());
    return to.data();
  }

  // download() waits for the work before the last mark(), and no later work may write what it
  // reads.
  void mark();
  void download(void* to, const void* from, size_t bytes);

 private:
  // Pinned memory, which is free again once its event is reached.
  struct Stage {
    Memory memory;
    size_t bytes;
    Event copied;
  };

  Compute& compute_;
  std::vector<Stage> stages_;
  Event marked_;
  Stream aside_;
};

}  // namespace sgang::cuda
