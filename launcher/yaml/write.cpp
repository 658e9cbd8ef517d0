#include <algorithm>

#include "base/text.h"
#include "launcher/yaml/node.h"

namespace sgang::yaml {
namespace {

std::string written_scalar(const std::string& text) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '/' || c == '-';
  };
  if (!text.empty() && text[0] != '-' && text != "..." && lower(text) != "null" &&
      std::ranges::all_of(text, plain)) {
    return text;
  }
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') {
      quoted += {'\\', c};
    } else if (c == '\n') {
      quoted += "\\n";
    } else if (static_cast<uint8_t>(c) < 0x20 || c == 0x7f) {
      quoted += fmt::format("\\x{:02x}", static_cast<int>(c));
    } else {
      quoted += c;
    }
  }
  return quoted + '"';
}

// What follows "key:" or "-".
std::string written_value(const Node& node, size_t indent) {
  if (node.kind == Node::Kind::null) return " null\n";
  if (node.kind == Node::Kind::scalar) return " " + written_scalar(node.text) + "\n";
  const bool is_list = node.kind == Node::Kind::list;
  if (node.children.empty()) return is_list ? " []\n" : " {}\n";
  std::string text = "\n";
  for (const Node& child : node.children) {
    text += std::string(indent, ' ') + (is_list ? "-" : written_scalar(child.key) + ":");
    std::string value = written_value(child, indent + 2);
    if (is_list && value[0] == '\n') value.erase(0, indent + 2);
    text += value;
  }
  return text;
}

}  // namespace

std::string write(const Node& map) { return written_value(map, 0).substr(1); }

}  // namespace sgang::yaml
