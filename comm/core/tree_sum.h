#pragma once

#include <functional>
#include <vector>

#include "base/memory.h"
#include "comm/core/communicator.h"
#include "cuda/api/device.h"

namespace sgang::comm {

// Sums `leaves` arrays of reals, spread over the ranks, in one fixed binary tree, so that the
// result has the same bits however many ranks there are. Rank r holds share_of(leaves, size, r).
//
// Each rank adds up the subtrees that lie wholly with it. Rank r then receives part r of all the
// others, finishes the tree for that part, and the parts are gathered.
//
// It owns buffers that operations use, so after Broken it must be left alone until that
// communicator is gone.
class TreeSum {
 public:
  // With a device, the arrays lie there and follow its default stream.
  TreeSum(size_t leaves, size_t count, cuda::Device* device = nullptr,
          DataType type = DataType::float32)
      : leaves_(leaves), count_(count), device_(device), type_(type) {}

  size_t count() const { return count_; }

  // Returns this rank's leaves.
  Share begin(Communicator& communicator);
  // Where to write the next of them. Then call push().
  Buffer next();
  void push();
  // After all of this rank's leaves. The sum holds until the next begin().
  Buffer finish();

 private:
  // The sum of leaves [first, end).
  struct Node {
    size_t first = 0;
    size_t end = 0;
    Buffer values;
  };

  Buffer in(const cuda::Memory& memory, size_t count) const;
  bool is_subtree(size_t first, size_t end) const;
  // Pushes a node, and adds up the top two for as long as they are siblings.
  void fold(std::vector<Node>& stack, Node node) const;
  std::vector<Node> subtrees_of(int rank) const;

  size_t leaves_;
  size_t count_;
  cuda::Device* device_;
  DataType type_;
  Communicator* communicator_ = nullptr;
  size_t next_leaf_ = 0;
  size_t leaves_left_ = 0;
  std::vector<Node> stack_;
  std::vector<cuda::Memory> levels_;  // the storage of stack_[i]
  cuda::Memory received_;
  size_t received_count_ = 0;
  cuda::Memory result_;
};

}  // namespace sgang::comm
