#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace sgang::spec {

using Environment = std::map<std::string, std::string>;

// Empty if it is not set.
std::string value_of(const Environment& environment, const std::string& name);

bool is_variable_name(std::string_view name);

// Expands to nothing. At the start of a text, it turns off the handling of $VAR, ~ and patterns.
inline constexpr std::string_view literal_mark = "${}";

// Replaces ${VAR} and ${VAR:-default}, and turns $${ into ${. Nothing else is special, and what a
// variable holds is not looked into. Throws InputError for bad syntax or an unset variable.
std::string expand(std::string_view text, const Environment& environment);
// The same, but a variable that is not set stays as ${NAME}.
std::string expand_known(const std::string& text, const Environment& known);
// Checks the syntax alone, and says whether the result depends on the environment.
bool uses_variables(std::string_view text);
// The names in its ${VAR}, as often as they occur.
std::vector<std::string> variables_in(std::string_view text);
// What expands to `text`.
std::string escape_variables(std::string_view text);

}  // namespace sgang::spec
