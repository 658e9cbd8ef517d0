#pragma once

#include "comm/ucx/shared_memory.h"

namespace sgang::comm::ucx {

// An allreduce among ranks that all share memory. Each lends part r of its buffer to rank r, a
// fragment at a time. That rank adds the fragments up and leaves the sum where they lie, and the
// lenders take it back. So a cache line moves between two cores twice, and in a ring four times.
class Exchange {
 public:
  Exchange(SharedMemory& memory, int rank, int size);

  void reset(const Operation& operation);
  // True if anything moved.
  bool advance();
  bool finished() const;
  const std::optional<Mismatch>& mismatch() const { return mismatch_; }
  std::vector<int> awaited() const;

 private:
  struct Part {
    std::span<char> bytes;
    size_t fragments = 0;  // at least one, which carries the signature
    size_t lent = 0;
    size_t done = 0;

    std::span<char> fragment(size_t index) const;
  };

  bool lend_and_take_back(int peer);
  bool add_up();

  SharedMemory& memory_;
  int rank_;
  Operation operation_;
  Signature signature_{};
  std::vector<Part> parts_;
  std::vector<char*> arrived_;  // by rank: its fragment of our part that is next to be added
  std::optional<Mismatch> mismatch_;
};

}  // namespace sgang::comm::ucx
