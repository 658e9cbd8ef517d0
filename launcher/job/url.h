#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sgang::spec {

// The parts of SCHEME://USER:PASSWORD@HOST/... The user and the password are still percent-encoded.
struct UrlLogin {
  std::string url;  // without the two
  std::optional<std::string> user;
  std::optional<std::string> password;
};

// A user with no password stays in the URL, except over HTTP, where it is a token.
UrlLogin split_login(const std::string& url);

std::string percent_decoded(std::string_view text);

}  // namespace sgang::spec
