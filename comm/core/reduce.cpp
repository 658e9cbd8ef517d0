#include <algorithm>

#include "base/memory.h"
#include "comm/core/buffer.h"

namespace sgang::comm {
namespace {

// Integers are summed as unsigned, so that an overflow wraps round.
template <typename T, typename Summed = T>
SGANG_VECTORIZED void reduce_as(void* target, const void* source, size_t count, Reduction how) {
  T* __restrict into = static_cast<T*>(target);
  const T* __restrict from = static_cast<const T*>(source);
  switch (how) {
    case Reduction::sum:
      for (size_t i = 0; i < count; ++i) {
        into[i] = static_cast<T>(static_cast<Summed>(into[i]) + static_cast<Summed>(from[i]));
      }
      break;
    case Reduction::min:
      for (size_t i = 0; i < count; ++i) into[i] = std::min(into[i], from[i]);
      break;
    case Reduction::max:
      for (size_t i = 0; i < count; ++i) into[i] = std::max(into[i], from[i]);
      break;
  }
}

}  // namespace

void reduce(void* into, const void* from, size_t count, DataType type, Reduction reduction) {
  switch (type) {
    case DataType::byte:
      return reduce_as<uint8_t>(into, from, count, reduction);
    case DataType::int32:
      return reduce_as<int32_t, uint32_t>(into, from, count, reduction);
    case DataType::int64:
      return reduce_as<int64_t, uint64_t>(into, from, count, reduction);
    case DataType::float32:
      return reduce_as<float>(into, from, count, reduction);
    case DataType::float64:
      return reduce_as<double>(into, from, count, reduction);
  }
}

}  // namespace sgang::comm
