#pragma once

#include "comm/core/fusion.h"
#include "comm/core/tree_sum.h"
#include "engine/capi/group.h"

namespace sgang::capi {

// A Fusion, or with shards a TreeSum, over the caller's buffers.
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
  void finish();

 private:
  void transfer(const comm::Buffer& to, const comm::Buffer& from);
  comm::Buffer in_tree(const float* values, size_t count) const;

  Group& group_;
  uint32_t shards_;
  comm::Fusion::Options options_;
  std::optional<comm::Fusion> fusion_;
  std::optional<comm::TreeSum> tree_;
  size_t tree_count_ = 0;
  std::vector<comm::Buffer> term_;
  size_t terms_left_ = 0;
  bool first_term_ = true;
  bool under_way_ = false;
};

}  // namespace sgang::capi
