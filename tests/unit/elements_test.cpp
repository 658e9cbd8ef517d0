#include "cuda/api/elements.h"

#include <cmath>

#include "comm/core/buffer.h"
#include "support/support.h"

namespace sgang::test {
namespace {

// From the definition of the format, with `fraction` bits after the point.
double value_of_bits(unsigned bits, int fraction) {
  const int exponent = static_cast<int>((bits & 0x7fff) >> fraction);
  const int bias = (1 << (14 - fraction)) - 1;
  const unsigned digits = (bits & ((1U << fraction) - 1)) + (exponent > 0 ? 1U << fraction : 0);
  return std::ldexp(digits, std::max(exponent, 1) - bias - fraction) *
         ((bits & 0x8000) != 0 ? -1 : 1);
}

template <typename T>
size_t wrong_conversions(int fraction) {
  const unsigned infinity = 0x7fff >> fraction << fraction;
  const auto narrowed = [](float value) { return static_cast<unsigned>(cuda::narrow<T>(value)); };
  size_t wrong = 0;
  for (unsigned size = 0; size < infinity; ++size) {
    for (const unsigned bits : {size, size | 0x8000}) {
      const auto value = static_cast<float>(value_of_bits(bits, fraction));
      const auto tie = static_cast<float>((value + value_of_bits(bits + 1, fraction)) / 2);
      const bool right = cuda::widen(static_cast<T>(bits)) == value && narrowed(value) == bits &&
                         narrowed(tie) == bits + bits % 2 &&
                         narrowed(std::nextafter(tie, 0.0F)) == bits &&
                         narrowed(std::nextafter(tie, 2 * tie)) == bits + 1;
      wrong += right ? 0 : 1;
    }
  }
  CHECK(cuda::widen(cuda::narrow<T>(-INFINITY)) == -INFINITY);
  CHECK(std::isnan(cuda::widen(cuda::narrow<T>(NAN))));
  return wrong;
}

}  // namespace

TEST_CASE("every 16-bit number converts exactly, and every tie goes to the even one") {
  CHECK(wrong_conversions<cuda::Half>(10) == 0);
  CHECK(wrong_conversions<cuda::BFloat16>(7) == 0);
}

TEST_CASE("a NaN wins a reduction from either side, and integers wrap") {
  for (const auto how : {comm::Reduction::sum, comm::Reduction::min, comm::Reduction::max}) {
    std::array<float, 2> into{NAN, 1};
    const std::array<float, 2> from{1, NAN};
    comm::reduce(into.data(), from.data(), 2, comm::DataType::float32, how);
    CHECK((std::isnan(into[0]) && std::isnan(into[1])));
  }
  for (const float zero : {0.0F, -0.0F})
    CHECK(std::signbit(cuda::combine<comm::Reduction::min>(zero, -zero)));
  CHECK(cuda::combine<comm::Reduction::sum>(INT32_MAX, 1) == INT32_MIN);
}

}  // namespace sgang::test
