#pragma once

#include <deque>
#include <exception>
#include <vector>

#include "comm/core/communicator.h"
#include "cuda/api/device.h"

namespace sgang::comm {

// Sums many tensors over the ranks in few operations, by packing the small ones together. Every
// rank adds the same tensors in the same order, so nothing has to be negotiated.
//
// It owns buffers that operations use, so after Broken it must outlive that communicator. Once a
// call has thrown, every later one throws the same and touches no tensor, until begin().
class Fusion {
 public:
  struct Options {
    size_t bucket_bytes = size_t{4} << 20;
    // float16 or bfloat16, for float32 and float64 to travel and be added as.
    std::optional<DataType> compression;
    // What real tensors are multiplied by first: 1 / ranks for a mean that cannot overflow.
    double scale = 1;
    // For tensors on a device, and the stream that they are computed on.
    cuda::Device* device = nullptr;
    void* stream = nullptr;
  };

  explicit Fusion(const Options& options) : options_(options) {}

  // Forgets whatever was added and not finished. In the same generation it first waits for what was
  // started, and leaves an error in that for the next call to throw.
  void begin(Communicator& communicator);
  void add(const Buffer& tensor);
  // Starts the bucket that is being filled.
  void flush();
  // Returns when every tensor holds its sum.
  void finish();

 private:
  struct Bucket {
    Buffer packed;                // always in `storage`
    std::vector<Buffer> tensors;  // none if a tensor travels in its own memory
    Ticket ticket{};
    cuda::Memory storage;
    size_t capacity = 0;
    Memory storage_memory = Memory::host;
  };

  template <typename Work>
  void unless_failed(const Work& work);
  Bucket& current();
  void start(const Buffer& packed);
  void start_filled();
  void pack(const Buffer& tensor, DataType type);
  void transfer(const Buffer& to, const Buffer& from, double scale) const;

  Options options_;
  Communicator* communicator_ = nullptr;
  uint64_t generation_ = 0;
  std::deque<Bucket> buckets_;  // they keep their storage from step to step
  size_t started_ = 0;
  bool filling_ = false;  // the bucket after those that were started, in its own storage
  std::exception_ptr failure_;
};

}  // namespace sgang::comm
