#pragma once

#include <functional>

#include "base/memory.h"

namespace sgang::engine {

// Sets how many threads the calling thread computes with, here and in oneDNN, and has them all
// treat denormal numbers as zero: an optimizer's moments decay into them, and they are slow.
void use_threads(int count);
size_t thread_count();

// Calls `work` on shares of [0, total), on as many threads as can each have `least` of it.
void parallel_for(size_t total, size_t least, const std::function<void(Share)>& work);

}  // namespace sgang::engine
