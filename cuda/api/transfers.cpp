#include "cuda/api/transfers.h"

#include <algorithm>
#include <bit>

namespace sgang::cuda {

void Transfers::upload(void* to, const void* from, size_t bytes) {
  Device* const device = compute_.device();
  if (device == nullptr) return compute_.copy(to, from, bytes);
  if (bytes == 0) return;
  const size_t room = std::bit_ceil(bytes);
  auto stage = std::ranges::find_if(stages_, [&](const Stage& each) {
    return each.bytes == room && device->reached(each.copied);
  });
  if (stage == stages_.end())
    stage = stages_.insert(stage, {device->allocate_pinned(room), room, device->make_event()});
  std::memcpy(stage->memory.get(), from, bytes);
  device->copy(to, stage->memory.get(), bytes, nullptr);
  device->record(stage->copied, nullptr);
}

void Transfers::mark() {
  Device* const device = compute_.device();
  if (device == nullptr) return;
  if (!marked_) {
    aside_ = device->make_stream();
    marked_ = device->make_event();
  }
  device->record(marked_, nullptr);
}

void Transfers::download(void* to, const void* from, size_t bytes) {
  Device* const device = compute_.device();
  if (device == nullptr) return compute_.copy(to, from, bytes);
  device->hold(aside_.get(), marked_);
  device->copy(to, from, bytes, aside_.get());
  device->synchronize(aside_.get());
}

}  // namespace sgang::cuda
