#pragma once

#include <cstddef>
#include <memory>
#include <span>

// Compiles a function once for each width of vector; the loader picks the widest that the processor
// has. A sanitizer's runtime is not ready when the loader picks, so it gets the plain one.
#if !defined(__x86_64__) || defined(SGANG_SANITIZED) || defined(__clang__)
#define SGANG_VECTORIZED
#elif __GNUC__ >= 12
#define SGANG_VECTORIZED \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define SGANG_VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#endif

namespace sgang {

// Zeroed floats that start on a cache line, and lie on huge pages when there are enough of them.
class Floats {
 public:
  Floats() = default;
  explicit Floats(size_t size);
  Floats(Floats&& other) noexcept { swap(other); }
  Floats& operator=(Floats&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Floats();

  // Makes room for at least `size`. The contents are lost if it has to grow.
  void reserve(size_t size) {
    if (size > size_) *this = Floats(size);
  }
  float* data() const { return data_; }
  size_t size() const { return size_; }
  std::span<float> span() const { return {data_, size_}; }

 private:
  void swap(Floats& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

  float* data_ = nullptr;
  size_t size_ = 0;
};

inline std::shared_ptr<void> allocate_zeros(size_t bytes) {
  const auto floats = std::make_shared<Floats>((bytes + sizeof(float) - 1) / sizeof(float));
  return {floats, floats->data()};
}

// Part `index` of `total` things cut into `parts` runs whose lengths differ by at most one.
struct Share {
  size_t first = 0;
  size_t count = 0;
};
inline Share share_of(size_t total, size_t parts, size_t index) {
  const size_t base = total / parts;
  const size_t longer = total % parts;
  return {.first = index * base + std::min(index, longer),
          .count = base + (index < longer ? 1 : 0)};
}

constexpr size_t divide_up(size_t value, size_t divisor) { return (value + divisor - 1) / divisor; }

}  // namespace sgang
