#include "comm/protocol/proof.h"

#include <sodium/crypto_shorthash_siphash24.h>
#include <sodium/utils.h>

#include <cstdint>

#include "base/error.h"
#include "base/text.h"

namespace sgang::protocol {

std::string proof_of(std::string_view secret, std::string_view text) {
  const std::string key = from_hex(secret).value_or("");
  if (key.size() != crypto_shorthash_siphashx24_KEYBYTES) {
    throw InputError("the job's secret is not 32 hexadecimal digits");
  }
  std::string hash(crypto_shorthash_siphashx24_BYTES, '\0');
  ::crypto_shorthash_siphashx24(reinterpret_cast<uint8_t*>(hash.data()),
                                reinterpret_cast<const uint8_t*>(text.data()), text.size(),
                                reinterpret_cast<const uint8_t*>(key.data()));
  return to_hex(hash);
}

bool equal_in_constant_time(std::string_view given, std::string_view wanted) {
  return given.size() == wanted.size() &&
         (given.empty() || ::sodium_memcmp(given.data(), wanted.data(), given.size()) == 0);
}

}  // namespace sgang::protocol
