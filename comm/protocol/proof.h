#pragma once

#include <string>
#include <string_view>

namespace sgang::protocol {

// Shows that the sender has the secret, and gives nothing of it away: SipHash-2-4 of the text, with
// 128 bits of output. The secret and the result are 32 hexadecimal digits, so a result can serve as
// another secret.
std::string proof_of(std::string_view secret, std::string_view text);

// Takes as long however early they differ.
bool equal_in_constant_time(std::string_view given, std::string_view wanted);

}  // namespace sgang::protocol
