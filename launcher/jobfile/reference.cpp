#include "launcher/jobfile/reference.h"

#include "base/text.h"
#include "launcher/jobfile/keys/keys.h"

namespace sgang::spec {
namespace {

// Found by trying, so that the schema cannot disagree with the parser.
bool accepts(const Key& key, const char* text) {
  JobSpec job{.directory = "/"};
  Role role;
  try {
    key.read(Field(yaml::parse(text, ""), ""), {job, role});
    return true;
  } catch (const InputError&) {
    return false;
  }
}

Json describe_key(const Key& key) {
  const auto any = [&](std::initializer_list<const char*> samples) {
    return std::ranges::any_of(samples, [&](const char* text) { return accepts(key, text); });
  };
  Json types{"null"};
  if (any({"{}", "{max: 1}", "{uri: a}", "{git: a}", "{a: /b}"})) types.push_back("object");
  if (key.path != "slurm" && any({"[1]", "[]"})) types.push_back("array");
  // Any scalar is text until its key reads it: 128 may be "128", and a name may be 2024.
  if (!any({"{}"}) || key.path == "modules" || key.path == "tensorboard" ||
      key.path == "node_setup") {
    for (const char* type : {"string", "number", "boolean"}) types.push_back(type);
  }
  Json schema{{"description", key.help}, {"type", types}};
  if (const Json value = default_of(key); !value.is_null()) schema["default"] = value;

  Json choices = Json::array();
  const std::vector<std::string> parts = split(key.help, '`');
  for (size_t i = 1; i < parts.size() && !any({"anything", "1", "a:/b"}); i += 2) {
    if (accepts(key, parts[i].c_str())) choices.push_back(parts[i]);
  }
  if (choices.size() > 1) schema["examples"] = choices;
  return schema;
}

}  // namespace

std::string key_reference() {
  std::string table = "| key | default | meaning |\n|---|---|---|\n";
  for (const Key& key : keys()) {
    const Json value = default_of(key);
    const std::string text = value.is_string() ? value.get<std::string>() : dump_json(value);
    table += fmt::format("| `{}` | {} | {} |\n", key.path, value.is_null() ? "" : "`" + text + "`",
                         key.help);
  }
  return table;
}

std::string job_schema() {
  Json root{{"$schema", "http://json-schema.org/draft-07/schema#"},
            {"title", "sgang job file"},
            {"type", "object"},
            {"required", {"name"}},
            {"patternProperties", {{"^(x-|\\.)", true}}}};
  for (const Key& key : keys()) {
    Json* section = &root;
    for (const std::string& name : split(key.path, '.')) {
      if (!section->contains("type")) (*section)["type"] = {"null", "object"};
      // A section that has a `type` may be written as that alone.
      if (name == "type") (*section)["type"].push_back("string");
      if (name == "dynamic") (*section)["type"] = {"null", "object", "string", "number"};
      if (name != "*") (*section)["additionalProperties"] = false;
      section = name == "*" ? &(*section)["additionalProperties"] : &(*section)["properties"][name];
    }
    *section = describe_key(key);
  }
  return dump_json(root, 2);
}

}  // namespace sgang::spec
