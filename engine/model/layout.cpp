#include "engine/model/layout.h"

#include <map>
#include <numeric>

#include "base/error.h"
#include "engine/model/random.h"

namespace sgang::engine {

Layout::Layout(const std::vector<Unit>& units) {
  constexpr size_t alignment = 16;  // floats in a cache line
  std::map<std::string, size_t> by_name;
  for (const Unit& unit : units) {
    PlacedUnit& placed = units_.emplace_back();
    placed.place.first = size_;
    for (const TensorSpec& spec : unit.tensors) {
      if (!spec.tied_to.empty()) {
        const auto owner = by_name.find(spec.tied_to);
        if (owner == by_name.end() || tensors_[owner->second].spec.shape != spec.shape) {
          throw InputError("the model ties {} to {}, which is no earlier tensor of that shape",
                           spec.name, spec.tied_to);
        }
        placed.offsets.push_back(tensors_[owner->second].place.first);
        continue;
      }
      if (!by_name.emplace(spec.name, tensors_.size()).second) {
        throw InputError("the model has two tensors named {}", spec.name);
      }
      const size_t count =
          std::accumulate(spec.shape.begin(), spec.shape.end(), size_t{1}, std::multiplies());
      placed.offsets.push_back(size_);
      tensors_.push_back({spec, {size_, count}});
      size_ += divide_up(count, alignment) * alignment;
    }
    placed.place.count = size_ - placed.place.first;
  }
}

std::vector<TensorView> Layout::views(size_t unit, const float* weights, float* gradients) const {
  std::vector<TensorView> result;
  for (const size_t offset : units_[unit].offsets) {
    result.push_back({weights + offset, gradients + offset});
  }
  return result;
}

void Layout::initialize(float* weights, uint64_t seed) const {
  for (const auto& [spec, place] : tensors_) {
    const uint64_t key = derive(seed, spec.name);
    for (size_t i = 0; i < place.count; ++i) {
      weights[place.first + i] = spec.mean + spec.spread * uniform(key, i);
    }
  }
}

}  // namespace sgang::engine
