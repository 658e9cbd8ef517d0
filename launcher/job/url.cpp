#include "launcher/job/url.h"

#include "base/text.h"

namespace sgang::spec {

UrlLogin split_login(const std::string& url) {
  const size_t scheme = url.find("://");
  if (scheme == std::string::npos) return {url};
  const size_t start = scheme + 3;
  const size_t at = url.substr(0, url.find('/', start)).rfind('@');
  if (at == std::string::npos || at < start) return {url};
  const std::string both = url.substr(start, at - start);
  const size_t colon = both.find(':');
  if (colon == std::string::npos && !lower(url).starts_with("http")) return {url};
  UrlLogin parts{url.substr(0, start) + url.substr(at + 1), both.substr(0, colon)};
  if (colon != std::string::npos) parts.password = both.substr(colon + 1);
  return parts;
}

std::string percent_decoded(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = text[i] == '%' ? from_hex(lower(text.substr(i + 1, 2))) : std::nullopt;
    if (byte && byte->size() == 1) {
      plain += *byte;
      i += 2;
    } else {
      plain += text[i];
    }
  }
  return plain;
}

}  // namespace sgang::spec
