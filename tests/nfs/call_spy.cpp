// Preloaded, it counts the listings of directories and the comparisons of strings, and prints both
// as the process exits. With SPY_STALE_READ=N, the descriptor of the Nth pread() goes stale, as on
// NFS: every read of it fails until the file is opened again.

#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

namespace {

std::atomic<long> listings = 0;
std::atomic<long> comparisons = 0;
std::atomic<long> reads = 0;
std::atomic<int> stale = -1;

template <typename Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

[[gnu::destructor]] void print_counts() {
  std::fprintf(stderr, "spy: %ld listings, %ld comparisons\n", listings.load(), comparisons.load());
}

}  // namespace

extern "C" {

void* fdopendir(int fd) {
  ++listings;
  return real<void*(int)>("fdopendir")(fd);
}

int memcmp(const void* left, const void* right, size_t size) noexcept {
  ++comparisons;
  const auto* const a = static_cast<const unsigned char*>(left);
  const auto* const b = static_cast<const unsigned char*>(right);
  for (size_t i = 0; i < size; ++i) {
    if (a[i] != b[i]) return a[i] - b[i];
  }
  return 0;
}

ssize_t pread(int fd, void* buf, size_t nbytes, off_t offset) {
  static const char* const nth = std::getenv("SPY_STALE_READ");
  if (nth != nullptr && ++reads == std::strtol(nth, nullptr, 10)) stale = fd;
  if (fd != stale) return real<decltype(pread)>("pread")(fd, buf, nbytes, offset);
  errno = ESTALE;
  return -1;
}

int dup3(int fd, int fd2, int flags) noexcept {
  if (fd2 == stale) stale = -1;
  return real<int(int, int, int)>("dup3")(fd, fd2, flags);
}

}  // extern "C"
