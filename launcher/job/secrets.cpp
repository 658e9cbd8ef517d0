#include "launcher/job/secrets.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

namespace sgang::spec {
namespace {

// Linux takes 128 KiB in one variable.
constexpr size_t largest_pack = size_t{120} << 10;
constexpr size_t largest_secret_file = size_t{1} << 20;

// The pack is NAME=HEX,NAME=HEX.
std::optional<std::string> find_value(const Secret& secret, const Environment& environment) {
  if (secret.value) return secret.value;
  for (const std::string& entry : split(value_of(environment, secrets_variable), ',')) {
    if (entry.starts_with(secret.variable + "=")) {
      return from_hex(entry.substr(secret.variable.size() + 1));
    }
  }
  const auto set = environment.find(secret.variable);
  return set == environment.end() ? std::nullopt : std::optional(set->second);
}

}  // namespace

std::vector<const Volume*> all_volumes(const JobSpec& job) {
  std::vector<const Volume*> volumes;
  volumes.reserve(job.volumes.size());
  for (const Volume& volume : job.volumes) volumes.push_back(&volume);
  for (const Role& role : job.roles) {
    for (const Volume& volume : role.volumes) volumes.push_back(&volume);
  }
  return volumes;
}

std::vector<const Image*> all_images(const JobSpec& job) {
  std::vector<const Image*> images;
  bool has_jobs = false;
  for (const Role& role : job.roles) {
    const Image* const image = &job.image_of(role);
    const bool again = image == &job.image && std::exchange(has_jobs, true);
    if (!image->empty() && !again) images.push_back(image);
  }
  return images;
}

std::vector<const Secret*> secrets_for_nodes(const JobSpec& job) {
  std::vector<const Secret*> secrets;
  const auto add = [&](const Secret& secret) {
    if (!secret.empty()) secrets.push_back(&secret);
  };
  for (const auto& [name, secret] : job.secrets) add(secret);
  for (const Role& role : job.roles) {
    for (const auto& [name, secret] : role.secrets) add(secret);
  }
  for (const Volume* volume : all_volumes(job)) {
    add(volume->bucket.access_key);
    add(volume->bucket.secret_key);
    for (const VolumeFile& file : volume->files) add(file.secret);
  }
  for (const Image* image : all_images(job)) {
    add(image->login.username);
    add(image->login.password);
  }
  return secrets;
}

bool has_secrets_to_carry(const JobSpec& job) {
  return std::ranges::any_of(secrets_for_nodes(job),
                             [](const Secret* secret) { return secret->file.empty(); });
}

std::string pack_secrets(const JobSpec& job, const Environment& environment) {
  Environment values;
  for (const Secret* secret : secrets_for_nodes(job)) {
    const auto value = secret->file.empty() ? find_value(*secret, environment) : std::nullopt;
    if (value && values.emplace(secret->variable, *value).first->second != *value) {
      throw InputError("two secrets with different values go by {}; give one another `env`",
                       secret->variable);
    }
  }
  std::vector<std::string> entries;
  for (const auto& [name, value] : values) entries.push_back(name + "=" + to_hex(value));
  std::string pack = join(entries, ",");
  if (pack.size() > largest_pack) {
    throw InputError("the secrets' values are over the limit of {} KiB; give large ones as files",
                     largest_pack >> 11);
  }
  return pack;
}

std::string secret_bytes(const Secret& secret, const Environment& environment) {
  if (secret.file.empty()) {
    if (auto value = find_value(secret, environment)) return *std::move(value);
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
