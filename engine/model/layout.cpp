#include "engine/model/layout.h"

#include <map>

#include "base/error.h"
#include "engine/model/random.h"

namespace sgang::engine {
namespace {

size_t count_of(const TensorSpec& spec) {
  constexpr size_t most = size_t{1} << 40;
  size_t count = 1;
  for (const uint64_t extent : spec.shape) {
    if (extent == 0 || extent > most / count) {
      throw InputError("the model's tensor {} is empty or too large", spec.name);
    }
    count *= extent;
  }
  return count;
}

}  // namespace

Layout::Layout(const std::vector<Unit>& units) {
  constexpr size_t alignment = 16;  // floats in a cache line
  std::map<std::string, std::pair<const TensorSpec*, Address>> by_name;
  for (const Unit& unit : units) {
    const size_t number = units_.size();
    PlacedUnit& placed = units_.emplace_back();
    placed.place.first = size_;
    for (const TensorSpec& spec : unit.tensors) {
      if (!spec.tied_to.empty()) {
        const auto owner = by_name.find(spec.tied_to);
        if (owner == by_name.end() || owner->second.first->shape != spec.shape) {
          throw InputError("the model ties {} to {}, which is no earlier tensor of that shape",
                           spec.name, spec.tied_to);
        }
        placed.addresses.push_back(owner->second.second);
        continue;
      }
      placed.addresses.push_back({number, size_ - placed.place.first});
      if (!by_name.try_emplace(spec.name, &spec, placed.addresses.back()).second) {
        throw InputError("the model has two tensors named {}", spec.name);
      }
      const size_t count = count_of(spec);
      tensors_.push_back({spec, {size_, count}});
      size_ += divide_up(count, alignment) * alignment;
    }
    placed.place.count = size_ - placed.place.first;
  }
  if (size_ == 0) throw InputError("the model has no tensors");
}

void initialize(const TensorSpec& spec, uint64_t seed, size_t first, std::span<float> values) {
  const uint64_t key = derive(seed, spec.name);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = spec.mean + spec.spread * uniform(key, first + i);
  }
}

}  // namespace sgang::engine
