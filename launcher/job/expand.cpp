#include "launcher/job/expand.h"

#include <algorithm>
#include <cctype>
#include <optional>

#include "base/error.h"
#include "base/text.h"

namespace sgang::spec {
namespace {

template <typename Lookup>
std::string substitute(std::string_view text, const Lookup& lookup) {
  std::string result;
  while (!text.empty()) {
    if (text.starts_with("$${")) {
      result += "${";
      text.remove_prefix(3);
    } else if (text.starts_with(literal_mark)) {
      text.remove_prefix(literal_mark.size());
    } else if (text.starts_with("${")) {
      const size_t end = text.find('}');
      if (end == std::string::npos)
        throw InputError("\"${{\" is not closed; write $${{ for itself");
      const std::string_view inside = text.substr(2, end - 2);
      const size_t dash = inside.find(":-");
      const std::string name(inside.substr(0, dash));
      if (!is_variable_name(name) || inside.find("${") != std::string::npos) {
        throw InputError("{} is neither ${{VAR}} nor ${{VAR:-default}}; write $${{ for itself",
                         quote(text.substr(0, end + 1)));
      }
      result += lookup(name, dash == std::string::npos
                                 ? std::nullopt
                                 : std::optional<std::string>(inside.substr(dash + 2)));
      text.remove_prefix(end + 1);
    } else {
      result += text.front();
      text.remove_prefix(1);
    }
  }
  return result;
}

}  // namespace

std::string value_of(const Environment& environment, const std::string& name) {
  const auto it = environment.find(name);
  return it == environment.end() ? "" : it->second;
}

bool is_variable_name(std::string_view name) {
  return !name.empty() && std::isdigit(static_cast<unsigned char>(name[0])) == 0 &&
         std::ranges::all_of(name,
                             [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
}

std::string expand(std::string_view text, const Environment& environment) {
  return substitute(text, [&](const std::string& name, const std::optional<std::string>& fallback) {
    const auto it = environment.find(name);
    if (fallback && (it == environment.end() || it->second.empty())) return *fallback;
    if (it == environment.end()) {
      throw InputError("{} is not set, and {} needs it", name, quote(text));
    }
    return it->second;
  });
}

std::string expand_known(const std::string& text, const Environment& known) {
  Environment used;
  for (const std::string& name : variables_in(text))
    used[name] = known.contains(name) ? known.at(name) : "${" + name + "}";
  return expand(text, used);
}

bool uses_variables(std::string_view text) { return !variables_in(text).empty(); }

std::vector<std::string> variables_in(std::string_view text) {
  std::vector<std::string> names;
  substitute(text, [&](const std::string& name, const auto&) {
    names.push_back(name);
    return "";
  });
  return names;
}

std::string escape_variables(std::string_view text) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) == "${") result += '$';
    result += text[i];
  }
  return result;
}

}  // namespace sgang::spec
