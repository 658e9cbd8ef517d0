#include "launcher/jobfile/field.h"

#include <algorithm>

#include "base/file.h"
#include "base/text.h"
#include "launcher/job/expand.h"

namespace sgang::spec {
namespace {

using Kind = yaml::Node::Kind;

// Names what is hard to see in text that was pasted from a page or typed in another layout.
std::string hidden_cause(std::string_view text) {
  const auto has = [&](std::initializer_list<std::string_view> marks) {
    return std::ranges::any_of(marks, [&](auto m) { return text.find(m) != std::string::npos; });
  };
  if (has({"\u00A0", "\u200B", "\u202F", "\u3000", "\uFEFF"})) {
    return "; it holds a no-break, wide or invisible space";
  }
  if (has({"\u201C", "\u201D", "\u2018", "\u2019"})) return "; use straight quotes, not curly ones";
  if (has({"\u2013", "\u2014", "\u2212"})) return "; use a plain \"-\"";
  return "";
}

// Names a point or a comma in a number that may have been meant either way.
std::string_view mark_cause(std::string_view text) {
  if (may_mark_thousands(text)) {
    return "; its point may mark decimals or thousands, so write it another way";
  }
  const size_t mark = text.find_first_not_of("0123456789");
  const bool grouped = mark > 0 && mark < text.size() - 1 &&
                       std::string_view(",' ").find(text[mark]) != std::string_view::npos &&
                       text[mark + 1] >= '0' && text[mark + 1] <= '9';
  return grouped ? "; a number has a decimal point, and no mark for thousands" : "";
}

std::string join_path(const std::string& parent, const std::string& key) {
  return parent.empty() ? key : parent + "." + key;
}

}  // namespace

void Field::expected(std::string_view wanted) const {
  const std::string found = is(Kind::null)   ? "empty"
                            : is(Kind::list) ? "a list"
                            : is(Kind::map)  ? "a map"
                                             : quote(node_->text) + hidden_cause(node_->text) +
                                                   std::string(mark_cause(node_->text));
  const bool at_key = node_->key_location.source && !is(Kind::scalar);
  (at_key ? node_->key_location : node_->location)
      .refuse("{} must be {}, not {}", path_.empty() ? "a job file" : path_, wanted, found);
}

void Field::unknown(const std::vector<std::string>& names) const {
  const std::string& key = node_->key;
  const size_t parent = path_.size() - key.size();
  node_->key_location.refuse(
      "unknown key {}{}{}; {}", quote(key), parent == 0 ? "" : " in " + path_.substr(0, parent - 1),
      key.find(':') != std::string::npos ? "; a space is missing after \":\"" : hidden_cause(key),
      suggest(key, names));
}

std::string_view Field::scalar(std::string_view wanted) const {
  if (!is(Kind::scalar)) expected(wanted);
  return node_->text;
}

std::string Field::text() const { return std::string(scalar("text")); }

std::string Field::expandable() const {
  std::string value = text();
  try {
    uses_variables(value);
  } catch (const InputError& error) {
    node_->location.refuse("{}: {}", path_, error.what());
  }
  return value;
}

std::string Field::file_path(const std::string& directory) const {
  if (scalar("a path").empty()) expected("a path");
  std::string value = expandable();
  if (value.starts_with("\u201C") || value.starts_with("\u2018")) expected("a path");
  if (value.starts_with('$') && !value.starts_with("${") && !value.starts_with("$${")) {
    node_->location.refuse("{}: write a variable as ${{VAR}}, with braces", path_);
  }
  if (value == "~" || value.starts_with("~/")) value.replace(0, 1, "${HOME}");
  if (value.starts_with("${")) return value;
  // ".." stays, since what it means depends on symbolic links.
  fs::path result;
  for (const fs::path& part : fs::path(escape_variables(directory)) / value) {
    if (part != "." && !part.empty()) result /= part;
  }
  return result;
}

std::string Field::joined_line() const {
  std::vector<std::string> parts;
  for (const Field& item : items()) parts.push_back(item.text());
  std::string value = join(parts, ",");
  if (value.empty() || value.find_first_of("\r\n") != std::string::npos) {
    expected("one line of text");
  }
  return value;
}

bool Field::looks_boolean() const {
  const auto words = {"true", "false", "yes", "no", "on", "off"};
  return is(Kind::scalar) && std::ranges::count(words, lower(node_->text)) > 0;
}

bool Field::boolean() const {
  const std::string word = lower(trim(scalar("true or false")));
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  expected("true or false");
}

uint64_t Field::whole(uint64_t least, uint64_t most) const {
  const std::string wanted = fmt::format("a whole number from {} to {}", least, most);
  const auto value = parse_whole(scalar(wanted));
  if (!value || *value < least || *value > most) expected(wanted);
  return *value;
}

int Field::count(int least, int most) const { return static_cast<int>(whole(least, most)); }

double Field::real() const {
  constexpr std::string_view wanted = "a number such as 0.001 or 1e-3";
  const auto value = parse_real(scalar(wanted));
  if (!value) expected(wanted);
  return *value;
}

std::string Field::choice(const std::vector<std::string>& names) const {
  std::string word = lower(trim(scalar("one of " + join(names, ", "))));
  if (std::ranges::count(names, word) > 0) return word;
  node_->location.refuse("{} cannot be {}{}; {}", path_, quote(node_->text),
                         hidden_cause(node_->text), suggest(word, names));
}

Seconds Field::duration() const {
  constexpr std::string_view wanted =
      "a time above zero with a unit, such as 30s, 90m, 2h or 1:30:00";
  const auto value = parse_duration(scalar(wanted));
  if (!value || value->count() <= 0) expected(wanted);
  return *value;
}

Mebibytes Field::memory() const {
  constexpr std::string_view wanted = "an amount above zero with a unit, such as 512M or 4Gi";
  const auto value = parse_memory(scalar(wanted));
  if (!value || *value == Mebibytes{0}) expected(wanted);
  return *value;
}

std::vector<Field> Field::items() const {
  if (!is(Kind::list)) return {*this};
  std::vector<Field> result;
  for (const yaml::Node& child : node_->children) {
    result.emplace_back(child, fmt::format("{}[{}]", path_, result.size()));
  }
  return result;
}

std::vector<Field> Field::entries() const {
  if (!is(Kind::map) && !is(Kind::null)) expected("a map of keys and values");
  std::vector<Field> result;
  for (const yaml::Node& child : node_->children) {
    result.emplace_back(child, join_path(path_, child.key));
  }
  return result;
}

}  // namespace sgang::spec
