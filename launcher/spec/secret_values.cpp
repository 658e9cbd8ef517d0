#include "launcher/spec/secret_values.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "launcher/spec/secrets.h"
#include "launcher/spec/shell_words.h"

namespace sgang::spec {
namespace {

// A short value, a plain word or a file's path may well be an argument for another reason.
bool is_distinctive(const std::string& value) {
  const bool plain = std::ranges::all_of(value, [](unsigned char c) { return std::isalpha(c); });
  std::error_code ignored;
  return value.size() >= (plain ? 16 : 8) && !fs::exists(value, ignored);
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
  for (const Volume* volume : all_volumes(job)) add_listed("secret_key", volume->bucket.secret_key);
  for (const Image* image : all_images(job)) add_listed("password", image->login.password);
  if (job.code) add_listed("password", job.code->login.password);
  for (const auto& [name, value] : environment) {
    if (is_well_known_secret(name)) add(name, value);
  }
}

void SecretValues::add(const std::string& name, const std::string& value) {
  if (is_distinctive(value)) names_.try_emplace(value, name);
}

std::optional<std::string> SecretValues::name_of_one_in(std::string_view text) const {
  const auto find = [&](std::string_view word) -> std::optional<std::string> {
    for (const size_t start : {size_t{0}, word.find('=') + 1, word.find(':') + 1}) {
      if (const auto found = names_.find(word.substr(start)); found != names_.end())
        return found->second;
    }
    return std::nullopt;
  };
  // The text may be one argument, whose value holds any character.
  std::optional<std::string> name = find(text);
  for (size_t at = 0, end = 0; !name && at < text.size(); at = end + 1) {
    end = std::min(text.find_first_of(" \t\n\"';&|()", at), text.size());
    name = find(text.substr(at, end - at));
  }
  return name;
}

}  // namespace sgang::spec
