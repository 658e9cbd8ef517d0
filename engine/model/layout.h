#pragma once

#include <vector>

#include "base/memory.h"
#include "engine/model/model.h"

namespace sgang::engine {

// Where each of a model's tensors lies in one flat array. Units are contiguous and in order.
class Layout {
 public:
  struct Tensor {
    TensorSpec spec;
    Share place;
  };

  explicit Layout(const std::vector<Unit>& units);

  size_t size() const { return size_; }
  size_t unit_count() const { return units_.size(); }
  // Each tensor that has storage of its own.
  const std::vector<Tensor>& tensors() const { return tensors_; }
  Share unit_place(size_t unit) const { return units_[unit].place; }

  std::vector<TensorView> views(size_t unit, const float* weights, float* gradients) const;
  void initialize(float* weights, uint64_t seed) const;

 private:
  struct PlacedUnit {
    Share place;
    std::vector<size_t> offsets;
  };

  std::vector<Tensor> tensors_;
  std::vector<PlacedUnit> units_;
  size_t size_ = 0;
};

}  // namespace sgang::engine
