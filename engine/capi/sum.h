#pragma once

#include <array>

#include "comm/core/fusion.h"
#include "comm/core/tree_sum.h"
#include "engine/capi/group.h"

namespace sgang::capi {

// A Fusion, or with shards a TreeSum, over the caller's buffers.
//
// A call that is refused changes nothing. After Broken, the sum touches no buffer until it begins
// in another generation; next() still counts, so a caller may go on to finish() for the error.
class Sum {
 public:
  Sum(Group& group, uint32_t shards, comm::Fusion::Options options);

  Group& group() const { return group_; }
  void* stream() const { return options_.stream; }
  // Whether operations may be using its memory.
  bool under_way() const { return under_way_; }

  Share begin();
  void add(const comm::Buffer& buffer);
  void next();
  // Throws what finish() would before it starts any operation.
  void require_complete() const;
  void finish();

 private:
  bool can_go_on() const;
  void require_can_go_on() const;
  void push_term();
  void finish_trees();
  void transfer(const comm::Buffer& to, const comm::Buffer& from) const;

  Group& group_;
  uint32_t shards_;
  comm::Fusion::Options options_;
  std::optional<comm::Fusion> fusion_;
  // One for float64, if the terms have any, and one in float32 for the other reals.
  std::array<std::optional<comm::TreeSum>, 2> trees_;
  std::exception_ptr tree_failure_;
  uint64_t generation_ = 0;  // in which it began
  std::vector<comm::Buffer> term_;
  size_t terms_left_ = 0;
  bool first_term_ = true;
  bool under_way_ = false;
};

}  // namespace sgang::capi
