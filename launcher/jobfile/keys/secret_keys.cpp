#include "launcher/jobfile/keys/secret_keys.h"

#include <cctype>

#include "base/text.h"
#include "launcher/job/expand.h"
#include "launcher/job/url.h"

namespace sgang::spec {
namespace {

std::string origin_of(const Field& field) {
  const auto& source = field.node().location.source;
  return source ? *source : "";
}

// A user or a password in a URL, which may be given as a variable.
Secret login_part(const std::string& text, const std::string& variable, const Field& field) {
  if (text.starts_with('$')) {
    const bool braces = text.starts_with("${") && text.ends_with('}');
    const std::string name = braces ? text.substr(2, text.size() - 3) : text.substr(1);
    if (is_variable_name(name) && (braces || as_variable_name(name) == name))
      return {.variable = name};
  }
  return {variable, "", percent_decoded(text), origin_of(field)};
}

}  // namespace

Secret read_secret(const Field& field, const std::string& directory, const std::string& variable) {
  using Kind = yaml::Node::Kind;
  const auto refuse = [&] {
    field.node().location.refuse("{} must be {{env: VAR}}, {{file: PATH}} or {{value: TEXT}}",
                                 field.path());
  };
  if (field.is(Kind::scalar)) {
    const std::string& text = field.node().text;
    const std::string name = text.starts_with("${") && text.ends_with('}')
                                 ? text.substr(2, text.size() - 3)
                                 : std::string();
    if (!is_variable_name(name)) refuse();
    return {.variable = name};
  }
  if (!field.is(Kind::map)) refuse();
  Secret secret;
  for (const Field& entry : field.entries()) {
    const std::string& key = entry.node().key;
    if (key == "file") {
      secret.file = entry.file_path(directory);
    } else if (key == "env" && is_variable_name(entry.node().text)) {
      secret.variable = entry.text();
    } else if (key == "value" && entry.node().children.empty()) {
      secret.value = entry.node().text;
      secret.origin = origin_of(entry);
    } else {
      refuse();
    }
  }
  if (secret.value && secret.variable.empty()) secret.variable = variable;
  if (secret.variable.empty() == secret.file.empty()) refuse();
  return secret;
}

Json write_secret(const Secret& secret) {
  return secret.file.empty() ? Json{{"env", secret.variable}} : Json{{"file", secret.file}};
}

SecretVariables read_secret_variables(const Field& field, const std::string& directory) {
  if (!field.is(yaml::Node::Kind::map)) {
    field.node().location.refuse("{} must be a map, such as {{TOKEN: {{file: ~/.token}}}}",
                                 field.path());
  }
  SecretVariables secrets;
  for (const Field& entry : field.entries()) {
    const std::string& name = entry.node().key;
    if (!is_variable_name(name)) {
      entry.node().key_location.refuse("{} cannot be the name of a variable", quote(name));
    }
    secrets.emplace_back(name, read_secret(entry, directory, name));
  }
  return secrets;
}

Json write_secret_variables(const SecretVariables& secrets) {
  if (secrets.empty()) return {};
  Json::object_t entries;
  entries.reserve(secrets.size());
  for (const auto& [name, secret] : secrets) entries.emplace_back(name, write_secret(secret));
  return entries;
}

bool read_login(const Field& entry, const std::string& directory, const std::string& prefix,
                Login& login) {
  const std::string& key = entry.node().key;
  if (key != "username" && key != "password") return false;
  (key == "username" ? login.username : login.password) =
      read_secret(entry, directory, as_variable_name(prefix + "_" + key));
  return true;
}

std::string without_login(const Field& field, const std::string& prefix, Login& login) {
  const auto [url, user, password] = split_login(std::string(trim(field.text())));
  if (user) login.username = login_part(*user, prefix + "_USERNAME", field);
  if (password) login.password = login_part(*password, prefix + "_PASSWORD", field);
  return url;
}

void write_login(const Login& login, Json& map) {
  if (!login.username.empty()) map["username"] = write_secret(login.username);
  if (!login.password.empty()) map["password"] = write_secret(login.password);
}

std::string as_variable_name(std::string_view text) {
  std::string name;
  for (const unsigned char c : text) {
    name += std::isalnum(c) != 0 ? static_cast<char>(std::toupper(c)) : '_';
  }
  return is_variable_name(name) ? name : "_" + name;
}

}  // namespace sgang::spec
