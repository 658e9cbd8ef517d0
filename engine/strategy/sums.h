#pragma once

// Where gradients are written and added up.

#include <optional>

#include "cuda/api/compute.h"
#include "engine/model/layout.h"

namespace sgang::engine {

// Room for one unit's values at a time, which is kept for the next unit that fits it.
class UnitBuffers {
 public:
  explicit UnitBuffers(cuda::Compute& compute) : compute_(compute) {}

  // The unit's room, which is set aside if it has none.
  float* take(size_t unit, size_t count);
  bool holds(size_t unit) const;
  void give_back(size_t unit);
  void give_back_all();

 private:
  struct Buffer {
    cuda::Array<float> values;
    std::optional<size_t> unit;
  };

  cuda::Compute& compute_;
  std::vector<Buffer> buffers_;
};

// The whole model's gradient, summed over one rank's passes.
class Accumulator {
 public:
  Accumulator(const Layout& layout, cuda::Compute& compute) : layout_(layout), compute_(compute) {}

  // With no passes, the sum is zero at once.
  void begin(size_t passes);
  // Where the pass under way writes a unit's gradients.
  float* room_for(size_t unit);
  // True if that was the unit's last.
  bool add(size_t unit);
  float* sum() const { return sum_.data(); }

 private:
  const Layout& layout_;
  cuda::Compute& compute_;
  cuda::Array<float> sum_{compute_};
  UnitBuffers later_{compute_};
  size_t pass_ = 0;
  size_t passes_ = 0;
};

// The sum of several terms, each of which comes a part at a time. Each part of the sum must be
// given its terms in order. With `in_a_tree` it has the bits that comm::TreeSum would give.
class RunningSum {
 public:
  RunningSum(cuda::Compute& compute, bool in_a_tree) : compute_(compute), in_a_tree_(in_a_tree) {}

  void resize(size_t count);
  void add(size_t term, size_t terms, Share part, const float* values);
  float* sum() const { return levels_.front().data(); }

 private:
  cuda::Compute& compute_;
  bool in_a_tree_;
  size_t count_ = 0;
  std::vector<cuda::Array<float>> levels_;  // sums of subtrees, largest first
};

}  // namespace sgang::engine
