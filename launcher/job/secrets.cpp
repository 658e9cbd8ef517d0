#include "launcher/job/secrets.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace sgang::spec {
namespace {

// Linux takes 128 KiB in one variable.
constexpr size_t largest_pack = size_t{120} << 10;

}  // namespace

std::vector<const Volume*> all_volumes(const JobSpec& job) {
  std::vector<const Volume*> volumes;
  volumes.reserve(job.volumes.size());
  for (const Volume& volume : job.volumes) volumes.push_back(&volume);
  for (const Role& role : job.roles) {
    for (const Volume& volume : role.volumes) volumes.push_back(&volume);
  }
  for (const SetupProgram& program : job.setup_programs) {
    for (const Volume& volume : program.keys.volumes) volumes.push_back(&volume);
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
  for (const SetupProgram& program : job.setup_programs) {
    if (!program.keys.image.empty()) images.push_back(&program.keys.image);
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
  for (const SetupProgram& program : job.setup_programs) {
    for (const auto& [name, secret] : program.keys.secrets) add(secret);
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

// The pack is NAME=HEX,NAME=HEX.
std::optional<std::string> find_secret_value(const Secret& secret, const Environment& environment) {
  if (secret.value) return secret.value;
  for (const std::string& entry : split(value_of(environment, secrets_variable), ',')) {
    if (entry.starts_with(secret.variable + "=")) {
      return from_hex(entry.substr(secret.variable.size() + 1));
    }
  }
  const auto set = environment.find(secret.variable);
  return set == environment.end() ? std::nullopt : std::optional(set->second);
}

std::string pack_secrets(const JobSpec& job, const Environment& environment) {
  Environment values;
  for (const Secret* secret : secrets_for_nodes(job)) {
    const auto value =
        secret->file.empty() ? find_secret_value(*secret, environment) : std::nullopt;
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

}  // namespace sgang::spec
