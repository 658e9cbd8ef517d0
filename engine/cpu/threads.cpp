#include "engine/cpu/threads.h"

#include <omp.h>

#if defined(__x86_64__)
#include <pmmintrin.h>
#endif

namespace sgang::engine {

void use_threads(int count) {
  omp_set_num_threads(count);
#if defined(__x86_64__)
#pragma omp parallel
  {
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
    _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
  }
#endif
}

size_t thread_count() { return static_cast<size_t>(omp_get_max_threads()); }

void parallel_for(size_t total, size_t least, const std::function<void(Share)>& work) {
  const size_t parts = std::min(thread_count(), total / least);
  if (parts <= 1) return work({0, total});
  // The whole team enters, because libgomp ends the threads that a smaller team leaves idle.
#pragma omp parallel for schedule(static, 1)
  for (size_t part = 0; part < parts; ++part) work(share_of(total, parts, part));
}

}  // namespace sgang::engine
