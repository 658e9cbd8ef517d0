#include "launcher/jobfile/checks/secret_values.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"
#include "launcher/command/shell_words.h"
#include "launcher/job/secrets.h"
#include "launcher/secrets/values.h"

namespace sgang::spec {
namespace {

// A short value, a word, a number or a path may well be an argument for another reason.
bool is_distinctive(const std::string& value) {
  const auto has = [&](char first, char last) {
    return std::ranges::any_of(value, [&](char c) { return first <= c && c <= last; });
  };
  const std::array kinds{has('a', 'z'), has('A', 'Z'), has('0', '9')};
  if (value.size() < (std::ranges::count(kinds, true) >= 2 ? 8U : 20U)) return false;
  // A key in base64 may begin with a slash too.
  const bool like_base64 = has('A', 'Z') && value.find_first_of("._-") == std::string::npos;
  std::error_code ignored;
  return (!value.starts_with('/') || like_base64) && !fs::exists(value, ignored);
}

// Such settings are often kept with the secrets, and are also part of paths and addresses.
bool names_a_plain_setting(const std::string& name) {
  const std::string text = lower(name);
  return text.ends_with("endpoint_url") ||
         is_one_of(
             "bucket database email endpoint entity host hostname name namespace project "
             "region user username",
             text.substr(text.find_last_of("_-.") + 1));
}

}  // namespace

bool is_well_known_secret(std::string_view name) {
  const auto endings = {"_ACCESS_KEY", "_ACCESS_TOKEN", "_API_KEY",  "_API_TOKEN",
                        "_AUTH_TOKEN", "_HUB_TOKEN",    "_PASSWORD", "_SECRET_KEY",
                        "_SECRET",     "_SESSION_TOKEN"};
  const std::string whole = '_' + std::string(name);
  return is_one_of("GH_TOKEN GITHUB_TOKEN GITLAB_TOKEN HF_TOKEN PGPASSWORD", name) ||
         std::ranges::any_of(endings, [&](const char* ending) { return whole.ends_with(ending); });
}

SecretValues::SecretValues(const JobSpec& job, const Environment& environment) {
  const auto add_listed = [&](const std::string& name, const Secret& secret) {
    if (names_a_plain_setting(name)) return;
    try {
      // A pipe can be read only once.
      std::error_code ignored;
      if (secret.file.empty() || fs::is_regular_file(expand(secret.file, environment), ignored)) {
        add(name, secret_text(secret, environment));
      }
    } catch (const InputError&) {
      return;  // Perhaps only the nodes have it.
    }
  };
  for (const auto& [name, secret] : job.secrets) add_listed(name, secret);
  for (const Role& role : job.roles) {
    for (const auto& [name, secret] : role.secrets) add_listed(name, secret);
  }
  for (const SetupProgram& program : job.setup_programs) {
    for (const auto& [name, secret] : program.keys.secrets) add_listed(name, secret);
  }
  for (const Volume* volume : all_volumes(job)) add_listed("secret_key", volume->bucket.secret_key);
  for (const Image* image : all_images(job)) add_listed("password", image->login.password);
  if (job.code) add_listed("password", job.code->login.password);
  for (const auto& [name, value] : environment) {
    if (is_well_known_secret(name)) add(name, value);
  }
  // A value that begins with another is found by that one.
  for (auto at = names_.begin(); at != names_.end(); ++at) {
    auto next = std::next(at);
    while (next != names_.end() && next->first.starts_with(at->first)) next = names_.erase(next);
  }
}

void SecretValues::add(const std::string& name, const std::string& value) {
  if (is_distinctive(value)) names_.try_emplace(value, name);
}

std::optional<std::string> SecretValues::name_of_one_in(std::string_view text) const {
  for (; !text.empty(); text.remove_prefix(1)) {
    const auto after = names_.upper_bound(text);
    if (after == names_.begin()) continue;
    const auto& [value, name] = *std::prev(after);
    if (text.starts_with(value)) return name;
  }
  return std::nullopt;
}

}  // namespace sgang::spec
