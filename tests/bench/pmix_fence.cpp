// The least that a program can do through PMIx. It prints when its fence has finished.

#include <pmix.h>

#include <chrono>
#include <cstdio>

int main() {
  pmix_proc_t self{};
  if (PMIx_Init(&self, nullptr, 0) != PMIX_SUCCESS ||
      PMIx_Fence(nullptr, 0, nullptr, 0) != PMIX_SUCCESS) {
    return 1;
  }
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  std::printf("reduced at %.6f\n", now.count());
  return PMIx_Finalize(nullptr, 0) == PMIX_SUCCESS ? 0 : 1;
}
