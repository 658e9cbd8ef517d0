#include "base/json_file.h"

#include <algorithm>
#include <sstream>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

namespace sgang {
namespace {

bool is_json_digit(char c) { return c >= '0' && c <= '9'; }

// Comments and trailing commas become spaces, so that lines and columns stay.
void blank_extensions(std::string& text) {
  size_t last = 0;  // the last character that counts
  bool spare_comma = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == ' ' || c == '\t' || c == '\r' || c == '\n') continue;
    const bool block = text.compare(at, 2, "/*") == 0;
    if (block || c == '#' || text.compare(at, 2, "//") == 0) {
      const size_t close = block ? text.find("*/", at + 2) : text.find('\n', at);
      if (block && close == std::string::npos) return;
      const size_t end = block ? close + 2 : std::min(close, text.size());
      std::replace_if(&text[at], &text[end], [](char one) { return one != '\n'; }, ' ');
      at = end - 1;
      continue;
    }
    if (spare_comma && (c == '}' || c == ']')) text[last] = ' ';
    spare_comma = c == ',' && text[last] != '{' && text[last] != '[';
    if (c == '"') {
      for (++at; at < text.size() && text[at] != '"' && text[at] != '\n'; ++at) {
        if (text[at] == '\\') ++at;
      }
    }
    last = at;
  }
}

// The typing or pasting mistake that explains why `token`, which follows `before`, is an error.
std::string_view json_typo(std::string_view before, std::string_view token) {
  const auto starts = [&](std::initializer_list<std::string_view> marks) {
    return std::ranges::any_of(marks, [&](auto mark) { return token.starts_with(mark); });
  };
  if (token.empty()) return trim(before).empty() ? "the file is empty" : "";
  if (starts({"```"})) return "a Markdown fence is left in the file";
  if (starts({"<<<<<<<"})) return "a merge conflict is left in the file";
  if (starts({"True", "False", "None", "TRUE", "FALSE", "NULL"})) {
    return "JSON's words are true, false and null";
  }
  if (starts({"NaN", "Infinity", "-Infinity"})) return "a number must be finite";
  if (starts({"'", "\u201C", "\u201D", "\u2018"})) return "text goes in straight double quotes";
  if (starts({"\u00A0", "\u3000", "\u200B", "\uFEFF"})) return "a no-break or invisible space";
  if (starts({"\uFF1A", "\uFF0C"})) return "a full-width colon or comma; use a plain one";
  if (trim(before).empty() && token[0] != '"') return "the file must start with {";
  if (before.ends_with(',') || before.ends_with(",0")) {
    const size_t comma = before.rfind(',');
    if (is_json_digit(token[0]) && comma > 0 && is_json_digit(before[comma - 1])) {
      return "a number has a decimal point, and no comma";
    }
  }
  return "";
}

// The parser's events carry no places, but they come in order, one for each token that is not a
// comma or a colon.
class JsonTreeBuilder final : public nlohmann::json_sax<Json> {
 public:
  JsonTreeBuilder(const std::string& text, const std::string& source, size_t deepest)
      : text_(text), source_(source), deepest_(deepest), stream_(text) {}

  JsonNode build() {
    Json::sax_parse(stream_, this);
    return std::move(root_);
  }

  bool null() override { return add_word(Kind::null); }
  bool boolean(bool /*value*/) override { return add_word(Kind::boolean); }
  bool number_integer(int64_t /*value*/) override { return add_number(); }
  bool number_unsigned(uint64_t /*value*/) override { return add_number(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return add_number(); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool string(std::string& value) override {
    add(Kind::string, consumed()).text = value;
    return true;
  }
  bool key(std::string& value) override {
    key_ = value;
    key_place_ = place_of(token_start());
    token_end_ = consumed();
    return true;
  }
  bool start_object(size_t /*count*/) override { return open(Kind::object); }
  bool start_array(size_t /*count*/) override { return open(Kind::array); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::detail::exception& error) override {
    const size_t at = std::min(token_start(), std::max(position - 1, token_end_));
    std::string_view cause = json_typo(text_.substr(0, at), text_.substr(at));
    if (cause.empty()) {
      // What the parser last read may be a secret.
      cause = error.what();
      cause = cause.substr(0, cause.find("; last read"));
      const size_t dash = cause.find(" - ");
      cause.remove_prefix(dash != std::string_view::npos ? dash + 3 : cause.find("] ") + 2);
      if (cause == "invalid literal") cause = "a key or a text must be in double quotes";
    }
    refuse(place_of(at), fmt::format("not valid JSON: {}", cause));
  }

 private:
  using Kind = JsonNode::Kind;

  [[noreturn]] void refuse(JsonNode::Place place, std::string_view cause) const {
    throw InputError("{}:{}:{}: {}", source_, place.line, place.column, cause);
  }

  size_t consumed() { return stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in); }
  size_t token_start() const {
    return std::min(text_.find_first_not_of(" \t\r\n,:", token_end_), text_.size());
  }

  JsonNode::Place place_of(size_t offset) {
    for (; counted_ < offset; ++counted_) {
      if (text_[counted_] != '\n') continue;
      ++line_;
      line_start_ = counted_ + 1;
    }
    return {line_, static_cast<int>(offset - line_start_) + 1};
  }

  JsonNode& add(Kind kind, size_t end) {
    JsonNode& node = open_.empty() ? root_ : open_.back()->children.emplace_back();
    node.kind = kind;
    node.place = place_of(token_start());
    node.key = std::exchange(key_, {});
    node.key_place = std::exchange(key_place_, {});
    token_end_ = end;
    if (open_.size() > deepest_) {
      refuse(node.place, fmt::format("nested deeper than the limit of {}", deepest_));
    }
    return node;
  }

  bool add_written(Kind kind, size_t end) {
    const size_t start = token_start();
    add(kind, end).text = text_.substr(start, end - start);
    return true;
  }
  bool add_word(Kind kind) { return add_written(kind, consumed()); }
  // The parser has read one character past it, unless the text ends there.
  bool add_number() {
    const size_t end = consumed();
    const bool at_end = end == text_.size() && is_json_digit(text_.back());
    return add_written(Kind::number, at_end ? end : end - 1);
  }

  bool open(Kind kind) {
    open_.push_back(&add(kind, consumed()));
    return true;
  }
  bool close() {
    open_.pop_back();
    token_end_ = consumed();
    return true;
  }

  std::string_view text_;
  const std::string& source_;
  size_t deepest_;
  std::istringstream stream_;
  JsonNode root_;
  std::vector<JsonNode*> open_;
  std::string key_;
  JsonNode::Place key_place_;
  size_t token_end_ = 0;
  size_t counted_ = 0;
  size_t line_start_ = 0;
  int line_ = 1;
};

}  // namespace

const JsonNode* JsonNode::find(std::string_view name) const {
  for (size_t i = children.size(); i-- > 0;) {
    if (children[i].key == name) return children[i].kind == Kind::null ? nullptr : &children[i];
  }
  return nullptr;
}

bool is_json(std::string_view text) { return Json::accept(text); }

JsonNode read_json(std::string text, const std::string& source, size_t deepest) {
  blank_extensions(text);
  return JsonTreeBuilder(text, source, deepest).build();
}

}  // namespace sgang
