#include "comm/protocol/proof.h"

#include <array>
#include <bit>
#include <cstdint>

#include "base/error.h"
#include "base/text.h"

namespace sgang::protocol {
namespace {

uint64_t little_endian(std::string_view bytes) {
  uint64_t word = 0;
  for (size_t i = 0; i < bytes.size(); ++i)
    word |= uint64_t{static_cast<uint8_t>(bytes[i])} << 8 * i;
  return word;
}

// Written out, since libsgang is loaded into programs that bring their own release of OpenSSL.
class SipHash {
 public:
  SipHash(uint64_t k0, uint64_t k1)
      : v_{k0 ^ 0x736f6d6570736575, k1 ^ 0x646f72616e646f6d ^ 0xee, k0 ^ 0x6c7967656e657261,
           k1 ^ 0x7465646279746573} {}

  void absorb(uint64_t word) {
    v_[3] ^= word;
    mix(2);
    v_[0] ^= word;
  }

  std::string finish() {
    v_[2] ^= 0xee;
    const std::string first = squeeze();
    v_[1] ^= 0xdd;
    return first + squeeze();
  }

 private:
  void mix(int rounds) {
    auto& [a, b, c, d] = v_;
    for (int i = 0; i < rounds; ++i) {
      a += b;
      b = std::rotl(b, 13) ^ a;
      a = std::rotl(a, 32);
      c += d;
      d = std::rotl(d, 16) ^ c;
      a += d;
      d = std::rotl(d, 21) ^ a;
      c += b;
      b = std::rotl(b, 17) ^ c;
      c = std::rotl(c, 32);
    }
  }

  std::string squeeze() {
    mix(4);
    const uint64_t word = v_[0] ^ v_[1] ^ v_[2] ^ v_[3];
    std::string bytes;
    for (int i = 0; i < 8; ++i) bytes += static_cast<char>(word >> 8 * i);
    return bytes;
  }

  std::array<uint64_t, 4> v_;
};

}  // namespace

std::string proof_of(std::string_view secret, std::string_view text) {
  const std::string key = from_hex(secret).value_or("");
  if (key.size() != 16) throw InputError("the job's secret is not 32 hexadecimal digits");
  SipHash hash(little_endian(key.substr(0, 8)), little_endian(key.substr(8)));
  const uint64_t length = text.size();
  for (; text.size() >= 8; text.remove_prefix(8)) hash.absorb(little_endian(text.substr(0, 8)));
  hash.absorb(little_endian(text) | length << 56);
  return to_hex(hash.finish());
}

bool equal_in_constant_time(std::string_view given, std::string_view wanted) {
  unsigned difference = given.size() == wanted.size() ? 0 : 1;
  for (size_t i = 0; i < std::min(given.size(), wanted.size()); ++i) {
    difference |= static_cast<unsigned char>(given[i] ^ wanted[i]);
  }
  return difference == 0;
}

}  // namespace sgang::protocol
