#pragma once

// A kernel is a struct of its arguments, and is written once for the host and the device. It has
// one of two forms.
//
// By rows: `operator()(team, row)` is called for each row. The team is a vector unit on the host
// and a block of threads on the device:
//   team.each(n, f)     calls f(i) for i below n
//   team.sum(n, f)      the sum of f(i), known to the whole team
//   team.largest(n, f)  the greatest f(i), likewise
//   team.once(f)        calls f()
// Place i always falls to the same thread, which is the only one to see what was written there.
//
// By columns: sums[c] becomes the sum of `term(row, c)` over the rows.
//
// The order of every sum depends only on the sizes.

#include <cmath>

#include "cuda/api/elements.h"

namespace sgang::cuda {

// Where largest() starts from.
template <typename T>
SGANG_ELEMENTWISE T least_of() {
  if constexpr (std::is_integral_v<T>) {
    return INT32_MIN;
  } else {
    return -INFINITY;
  }
}

struct ByRows {
  size_t rows = 0;
  uint32_t width = 0;
};

struct ByColumns {
  size_t rows = 0;
  uint32_t width = 0;
  float* sums = nullptr;
};

// A flat array, cut into rows.
struct Flat : ByRows {
  static constexpr uint32_t chunk = 4096;

  Flat(size_t values) : ByRows{(values + chunk - 1) / chunk, chunk}, count(values) {}
  SGANG_ELEMENTWISE uint32_t length(size_t row) const {
    return row + 1 < rows ? width : static_cast<uint32_t>(count - row * width);
  }

  size_t count;
};

}  // namespace sgang::cuda
