#include "launcher/jobfile/keys/node_setup_key.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::spec {
namespace {

// Each has an image to fetch, and its variables travel with the rank's.
constexpr size_t most_setup_programs = 64;

// A program takes these as a role does.
std::vector<std::string> program_key_names() {
  return {"command", "args", "image", "workdir", "env", "secrets", "volumes"};
}

const Key& roles_key(const std::string& name) {
  const std::string path = "roles.*." + name;
  return *std::ranges::find(keys(), path, &Key::path);
}

SetupProgram read_setup_program(const Field& field, JobSpec& job) {
  const yaml::Location& where = field.node().key_location;
  SetupProgram program{.keys = {.name = field.node().key}};
  if (!field.is(yaml::Node::Kind::map) || !is_name(program.keys.name)) {
    where.refuse(
        "node_setup must be lines for bash, or programs by their names, such as {{fetch: "
        "{{command: ./fetch.sh}}}}; put a line that holds \": \" in quotes");
  }
  std::vector<std::string> names = program_key_names();
  names.insert(names.end(), {"role", "each"});
  for (const Field& entry : field.entries()) {
    const std::string& name = entry.node().key;
    if (std::ranges::count(names, name) == 0) entry.unknown(names);
    if (entry.is(yaml::Node::Kind::null)) continue;
    if (name == "role") {
      program.role = entry.text();
    } else if (name == "each") {
      program.each = entry.choice<SetupProgram::Each>();
    } else {
      roles_key(name).read(entry, {job, program.keys});
    }
  }
  const Role& own = program.keys;
  if (own.command.empty() && own.image.empty()) {
    where.refuse("{} needs a command, or an image with an entry point", quote(own.name));
  }
  if (!own.args.empty() && !own.command.script.empty()) {
    where.refuse("args goes with an image's entry point, or with a command that is a list");
  }
  // Each rank has its own, so each must have it filled.
  if (field.node().find("each") == nullptr &&
      std::ranges::count(own.volumes, Volume::Source::scratch, &Volume::source) > 0) {
    program.each = SetupProgram::Each::rank;
  }
  return program;
}

}  // namespace

void read_setup_programs(const Field& field, JobSpec& job) {
  for (const Field& entry : field.entries()) {
    if (entry.is(yaml::Node::Kind::null)) continue;
    if (job.setup_programs.size() == most_setup_programs) {
      entry.node().key_location.refuse("more than the limit of {} programs in node_setup",
                                       most_setup_programs);
    }
    job.setup_programs.push_back(read_setup_program(entry, job));
  }
}

Json write_node_setup(Target target) {
  Json all = given_text(target.job.node_setup);
  for (SetupProgram& program : target.job.setup_programs) {
    Json& json = all[program.keys.name];
    for (const std::string& name : program_key_names()) {
      if (Json value = roles_key(name).write({target.job, program.keys}); !value.is_null())
        json[name] = std::move(value);
    }
    if (!program.role.empty()) json["role"] = program.role;
    json["each"] = program.each;
  }
  return all;
}

}  // namespace sgang::spec
