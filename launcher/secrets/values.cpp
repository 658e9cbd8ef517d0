#include "launcher/secrets/values.h"

#include "base/error.h"
#include "base/file.h"

namespace sgang::spec {

constexpr size_t largest_secret_file = size_t{1} << 20;

std::string secret_bytes(const Secret& secret, const Environment& environment) {
  if (secret.file.empty()) {
    if (auto value = find_secret_value(secret, environment)) return *std::move(value);
    throw InputError("the variable {} is not set, and a secret comes from it", secret.variable);
  }
  const std::string path = expand(secret.file, environment);
  std::string bytes;
  try {
    bytes = read_file(path, largest_secret_file + 1);
  } catch (const Error& error) {
    throw InputError("a secret's file: {}", error.what());
  }
  if (bytes.size() > largest_secret_file) {
    throw InputError("{} is over the limit of 1 MiB for a secret", path);
  }
  return bytes;
}

std::string secret_text(const Secret& secret, const Environment& environment) {
  if (secret.empty()) return "";
  std::string text = secret_bytes(secret, environment);
  if (!secret.file.empty()) {
    if (text.starts_with("\uFEFF")) text.erase(0, 3);
    text.erase(text.find_last_not_of("\r\n") + 1);
  }
  if (text.find('\0') != std::string::npos) {
    throw InputError("the secret in {}{} is not UTF-8 text: it holds a NUL", secret.file,
                     secret.variable);
  }
  return text;
}

void apply_secrets(const SecretVariables& secrets, const Environment& source,
                   Environment& environment) {
  for (const auto& [name, secret] : secrets) environment[name] = secret_text(secret, source);
}

}  // namespace sgang::spec
