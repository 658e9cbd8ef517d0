#include "engine/strategy/sums.h"

#include <algorithm>
#include <bit>

namespace sgang::engine {

float* UnitBuffers::take(size_t unit, size_t count) {
  Buffer* best = nullptr;
  for (Buffer& buffer : buffers_) {
    if (buffer.unit == unit) return buffer.values.data();
    // The smallest that fits, or else the largest, to be grown.
    const auto misfit = [&](const Buffer& each) {
      const size_t size = each.values.size();
      return size >= count ? std::pair(0, size - count) : std::pair(1, count - size);
    };
    if (!buffer.unit && (best == nullptr || misfit(buffer) < misfit(*best))) best = &buffer;
  }
  if (best == nullptr) best = &buffers_.emplace_back(Buffer{cuda::Array<float>(compute_)});
  best->unit = unit;
  return best->values.reserve(count);
}

bool UnitBuffers::holds(size_t unit) const {
  return std::ranges::count(buffers_, unit, &Buffer::unit) > 0;
}

void UnitBuffers::give_back(size_t unit) {
  for (Buffer& buffer : buffers_) {
    if (buffer.unit == unit) buffer.unit.reset();
  }
}

void UnitBuffers::give_back_all() {
  for (Buffer& buffer : buffers_) buffer.unit.reset();
}

void Accumulator::begin(size_t passes) {
  sum_.reserve(layout_.size());
  later_.give_back_all();
  pass_ = 0;
  passes_ = passes;
  if (passes == 0) compute_.run(cuda::Zero{layout_.size(), sum()});
}

float* Accumulator::room_for(size_t unit) {
  const Share place = layout_.unit_place(unit);
  return pass_ == 0 ? sum() + place.first : later_.take(unit, place.count);
}

bool Accumulator::add(size_t unit) {
  if (const Share place = layout_.unit_place(unit); pass_ > 0 && place.count > 0) {
    compute_.run(cuda::Add{place.count, sum() + place.first, room_for(unit)});
    later_.give_back(unit);
  }
  const bool last = pass_ + 1 >= passes_;
  if (unit == 0) ++pass_;
  return last;
}

void RunningSum::resize(size_t count) {
  count_ = count;
  levels_.clear();
  levels_.emplace_back(compute_, count);
}

// The subtrees that are waiting for a sibling are the ones in the binary form of `term`.
void RunningSum::add(size_t term, size_t terms, Share part, const float* values) {
  if (part.count == 0) return;
  const auto level = [&](size_t number) {
    while (levels_.size() <= number) levels_.emplace_back(compute_, count_);
    return levels_[number].data() + part.first;
  };
  size_t depth = in_a_tree_ ? std::popcount(term) : std::min<size_t>(term, 1);
  const size_t rest = !in_a_tree_ || term + 1 == terms ? 0 : depth - std::countr_one(term);
  if (depth == rest) return compute_.copy(level(depth), values, part.count * sizeof(float));
  for (; depth > rest; values = level(--depth)) {
    compute_.run(cuda::Add{part.count, level(depth - 1), values});
  }
}

}  // namespace sgang::engine
