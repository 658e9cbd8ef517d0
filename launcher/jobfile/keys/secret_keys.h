#pragma once

#include "base/json.h"
#include "launcher/job/resources.h"
#include "launcher/jobfile/field.h"

namespace sgang::spec {

// `{env: VAR}`, `{file: PATH}`, or `{value: TEXT}`, which is written out as `{env: VAR}`: with the
// `env` beside it, or else with `variable`. No message shows a value.
Secret read_secret(const Field& field, const std::string& directory, const std::string& variable);
Json write_secret(const Secret& secret);

SecretVariables read_secret_variables(const Field& field, const std::string& directory);
Json write_secret_variables(const SecretVariables& secrets);

// Takes the entry if it is `username` or `password`. `prefix` starts the names of their variables.
bool read_login(const Field& entry, const std::string& directory, const std::string& prefix,
                Login& login);
// Moves the user and password of SCHEME://USER:PASSWORD@HOST/... into `login`.
std::string without_login(const Field& field, const std::string& prefix, Login& login);
void write_login(const Login& login, Json& map);

// "my-set" gives MY_SET.
std::string as_variable_name(std::string_view text);

}  // namespace sgang::spec
