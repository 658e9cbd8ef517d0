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
  // A tied tensor lies in another unit than the one that uses it.
  struct Address {
    size_t unit = 0;
    size_t offset = 0;
  };

  explicit Layout(const std::vector<Unit>& units);

  size_t size() const { return size_; }
  size_t unit_count() const { return units_.size(); }
  // Each tensor that has storage of its own.
  const std::vector<Tensor>& tensors() const { return tensors_; }
  Share unit_place(size_t unit) const { return units_.at(unit).place; }
  const std::vector<Address>& addresses(size_t unit) const { return units_.at(unit).addresses; }

 private:
  struct PlacedUnit {
    Share place;
    std::vector<Address> addresses;
  };

  std::vector<Tensor> tensors_;
  std::vector<PlacedUnit> units_;
  size_t size_ = 0;
};

// The initial values of a tensor, from element `first`.
void initialize(const TensorSpec& spec, uint64_t seed, size_t first, std::span<float> values);

}  // namespace sgang::engine
