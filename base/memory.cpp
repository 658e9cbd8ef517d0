#include "base/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "base/error.h"

namespace sgang {

Floats::Floats(size_t size) : size_(size) {
  constexpr size_t cache_line = 64;
  constexpr size_t huge_page = size_t{2} << 20;
  const size_t wanted = std::max(size * sizeof(float), cache_line);
  const size_t alignment = wanted >= huge_page / 2 ? huge_page : cache_line;
  const size_t bytes = divide_up(wanted, alignment) * alignment;
  data_ = static_cast<float*>(std::aligned_alloc(alignment, bytes));
  if (data_ == nullptr) throw Error("out of memory: cannot allocate {} bytes", bytes);
  if (alignment == huge_page) ::madvise(data_, bytes, MADV_HUGEPAGE);
  std::memset(data_, 0, wanted);
}

Floats::~Floats() { std::free(data_); }

}  // namespace sgang
