#include <yaml-cpp/emitter.h>

#include <algorithm>
#include <cctype>

#include "launcher/yaml/node.h"

namespace sgang::yaml {
namespace {

// Only simple words go without quotes. yaml-cpp 0.7 would leave a carriage return bare, or "...".
void emit_text(YAML::Emitter& out, const std::string& text) {
  const auto simple = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '/' || c == '-';
  };
  if (text.starts_with('-') || text == "..." || !std::ranges::all_of(text, simple)) {
    out << YAML::DoubleQuoted;
  }
  out << text;
}

void emit(YAML::Emitter& out, const Node& node) {
  if (node.kind == Node::Kind::scalar) return emit_text(out, node.text);
  if (node.kind == Node::Kind::null) {
    out << YAML::Null;
    return;
  }
  const bool is_map = node.kind == Node::Kind::map;
  if (node.children.empty()) out << YAML::Flow;
  out << (is_map ? YAML::BeginMap : YAML::BeginSeq);
  for (const Node& child : node.children) {
    if (is_map) emit_text(out, child.key);
    emit(out, child);
  }
  out << (is_map ? YAML::EndMap : YAML::EndSeq);
}

}  // namespace

std::string write(const Node& map) {
  YAML::Emitter out;
  out.SetNullFormat(YAML::LowerNull);
  emit(out, map);
  return std::string(out.c_str(), out.size()) + '\n';
}

}  // namespace sgang::yaml
