#include "launcher/import/kubernetes/variables.h"

#include "launcher/job/expand.h"
#include "launcher/yaml/node.h"

namespace sgang::import {

Phrase Phrase::variable(std::string name) {
  Phrase phrase;
  phrase.parts_.push_back({std::move(name), true});
  return phrase;
}

void Phrase::add(std::string_view literal) {
  if (literal.empty()) return;
  if (parts_.empty() || parts_.back().is_variable) parts_.emplace_back();
  parts_.back().text += literal;
}

void Phrase::add(const Phrase& other) {
  for (const Part& part : other.parts_) part.is_variable ? parts_.push_back(part) : add(part.text);
}

size_t Phrase::size() const {
  size_t total = 0;
  for (const Part& part : parts_) total += part.text.size();
  return total;
}

std::string Phrase::for_job() const {
  std::string result;
  for (const auto& [text, is_variable] : parts_) {
    if (!is_variable) {
      result += spec::escape_variables(text);
      continue;
    }
    // A $ just before would escape the variable, so each becomes the default of one that is unset.
    const size_t end = result.find_last_not_of('$') + 1;
    if (end < result.size()) result.insert(end, "${SGANG_UNSET:-").append("}");
    result += "${" + text + "}";
  }
  return result;
}

std::string Phrase::for_bash() const {
  std::string result;
  for (const auto& [text, is_variable] : parts_) result += is_variable ? "${" + text + "}" : text;
  return result;
}

Phrase substitute(std::string_view text, const Scope& scope) {
  Phrase result;
  size_t added = 0;
  // Past the last ")" nothing refers to a variable.
  const size_t unclosed = text.size() - (text.rfind(')') + 1);
  while (!text.empty()) {
    const bool opens = text.starts_with("$(") && text.size() > unclosed;
    const size_t close = opens ? text.find(')') : std::string::npos;
    const bool refers = close != std::string::npos;
    size_t length = refers ? close + 1 : std::min(text.find('$', 1), text.size());
    const auto known = refers ? scope.find(std::string(text.substr(2, close - 2))) : scope.end();
    if (text.starts_with("$$")) {
      result.add("$");
      length = 2;
    } else if (known == scope.end()) {
      result.add(text.substr(0, length));
    } else {
      // Each variable can double the one above it.
      if (added += known->second.size(); added > yaml::most_text) {
        throw InputError("more than the limit of {} KiB of text, with $(VAR) replaced",
                         yaml::most_text >> 10);
      }
      result.add(known->second);
    }
    text.remove_prefix(length);
  }
  return result;
}

}  // namespace sgang::import
