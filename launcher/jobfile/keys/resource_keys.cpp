#include "launcher/jobfile/keys/resource_keys.h"

#include <algorithm>

#include "base/file.h"
#include "base/text.h"
#include "launcher/jobfile/keys/secret_keys.h"
#include "launcher/jobfile/keys/volume_keys.h"

namespace sgang::spec {
namespace {

std::vector<std::string> read_words(const Field& field) {
  std::vector<std::string> words;
  for (const Field& item : field.items()) words.push_back(item.expandable());
  return words;
}

// One line that no program could take for an option. It may hold a password, so it is not shown.
std::string read_address(const Field& field) {
  std::string text(trim(field.text()));
  if (text.empty() || text.starts_with('-') || text.find_first_of("\r\n") != std::string::npos) {
    field.node().location.refuse("{} must be one line that does not start with \"-\"",
                                 field.path());
  }
  return text;
}

void read_uri(const Field& field, const std::string& directory, Image& image) {
  const std::string text = read_address(field);
  const auto endings = {".sif", ".simg", ".img", ".sqsh", ".squashfs", "/"};
  std::error_code ignored;
  if (text.find("://") != std::string::npos) {
    // An "@" in a name that has no registry starts its digest.
    const size_t at = text.find('@');
    const bool digest = at != std::string::npos && text.compare(at, 8, "@sha256:") == 0;
    image.uri = digest ? text : without_login(field, "REGISTRY", image.login);
  } else if (text.starts_with("docker-archive:") || text.starts_with("oci-archive:") ||
             text.starts_with("oci:/") || text.starts_with("oci:.")) {
    const size_t colon = text.find(':');
    image.uri = text.substr(0, colon + 1) +
                (fs::path(directory) / text.substr(colon + 1)).lexically_normal().native();
  } else if (text.find_first_of("/.~$") == 0 ||
             std::ranges::any_of(endings, [&](const char* end) { return text.ends_with(end); }) ||
             fs::is_directory(fs::path(directory) / text / "bin", ignored)) {
    image.uri = field.file_path(directory);
  } else if (text.find_first_of(" \t") != std::string::npos) {
    field.expected("a path, or a name such as ubuntu:24.04");
  } else {
    yaml::Node named = field.node();
    named.text = "docker://" + text;
    read_uri(Field(named, field.path()), directory, image);
  }
}

void read_image_map(const Field& field, const std::string& directory, Image& image) {
  const std::vector<std::string> names{"uri",     "runtime",  "fallback", "args",
                                       "workdir", "writable", "username", "password"};
  for (const Field& entry : field.entries()) {
    const std::string& key = entry.node().key;
    if (std::ranges::count(names, key) == 0) entry.unknown(names);
    if (entry.is(yaml::Node::Kind::null)) continue;
    if (key == "uri") read_uri(entry, directory, image);
    if (key == "runtime") {
      image.runtime = entry.choice({"auto", "apptainer", "singularity", "pyxis", "host"});
    }
    if (key == "fallback") image.fallback = entry.choice({"host", "none"});
    if (key == "args") image.args = read_words(entry);
    if (key == "workdir") image.own_workdir = entry.boolean();
    if (key == "writable") image.writable = entry.boolean();
    read_login(entry, directory, "REGISTRY", image.login);
  }
}

Image read_image(const Field& field, const std::string& directory) {
  Image image;
  (field.is(yaml::Node::Kind::map) ? read_image_map : read_uri)(field, directory, image);
  if (image.empty()) field.node().location.refuse("{} needs a uri", field.path());
  return image;
}

Json write_image(const Image& image) {
  if (image.empty()) return {};
  Json json{{"uri", image.uri}};
  if (!image.runtime.empty()) json["runtime"] = image.runtime;
  if (!image.fallback.empty()) json["fallback"] = image.fallback;
  if (!image.args.empty()) json["args"] = image.args;
  if (image.own_workdir) json["workdir"] = true;
  if (image.writable) json["writable"] = true;
  write_login(image.login, json);
  return json.size() == 1 ? Json(image.uri) : json;
}

void read_code_source(const Field& field, Code::Source source, const std::string& directory,
                      Code& code) {
  if (!code.from.empty()) field.node().key_location.refuse("code takes one of path, git and rsync");
  const std::string text = read_address(field);
  // As git and rsync read it: a colon before any slash follows a host or a scheme.
  const bool remote =
      source != Code::Source::folder && !text.starts_with('$') && text.find(':') < text.find('/');
  code.source = source;
  code.from = remote
                  ? without_login(field, source == Code::Source::git ? "GIT" : "RSYNC", code.login)
                  : field.file_path(directory);
}

void read_code(const Field& field, Target t) {
  using Source = Code::Source;
  const std::string& directory = t.job.directory;
  Code& code = t.job.code.emplace();
  if (!field.is(yaml::Node::Kind::map)) {
    const std::string text = field.text();
    const bool url = text.find("://") != std::string::npos || text.starts_with("git@");
    const Source source = text.starts_with("rsync://") ? Source::rsync : Source::git;
    return read_code_source(field, url ? source : Source::folder, directory, code);
  }
  const std::vector<std::string> names{"path",  "git",      "rsync",    "ref",     "keep_name",
                                       "mount", "max_size", "username", "password"};
  for (const Field& entry : field.entries()) {
    const std::string& key = entry.node().key;
    if (std::ranges::count(names, key) == 0) entry.unknown(names);
    if (entry.is(yaml::Node::Kind::null)) continue;
    if (key == "path") read_code_source(entry, Source::folder, directory, code);
    if (key == "git") read_code_source(entry, Source::git, directory, code);
    if (key == "rsync") read_code_source(entry, Source::rsync, directory, code);
    if (key == "ref") code.ref = read_address(entry);
    if (key == "keep_name") code.keep_name = entry.boolean();
    if (key == "max_size") code.limit = entry.memory();
    if (key == "mount") {
      const fs::path mount = fs::path(entry.expandable()).lexically_normal();
      const bool inside = mount.is_relative() && !mount.empty() && *mount.begin() != "..";
      code.mount = inside ? mount.native() : read_mount(entry);
    }
    read_login(entry, directory, field.node().find("rsync") != nullptr ? "RSYNC" : "GIT",
               code.login);
  }
  if (code.from.empty()) field.node().location.refuse("code needs one of path, git and rsync");
  if (!code.ref.empty() && code.source != Source::git) {
    field.node().find("ref")->key_location.refuse("ref goes with git");
  }
  if (code.keep_name && code.source != Source::rsync) {
    field.node().find("keep_name")->key_location.refuse("keep_name goes with rsync");
  }
}

Json write_code(Target t) {
  if (!t.job.code) return {};
  const Code& code = *t.job.code;
  const char* const key = code.source == Code::Source::git     ? "git"
                          : code.source == Code::Source::rsync ? "rsync"
                                                               : "path";
  Json json{{key, code.from}};
  if (!code.ref.empty()) json["ref"] = code.ref;
  if (code.keep_name) json["keep_name"] = true;
  if (!code.mount.empty()) json["mount"] = code.mount;
  json["max_size"] = format_memory(code.limit);
  write_login(code.login, json);
  return json;
}

void read_tensorboard(const Field& field, Target t) {
  if (!field.is(yaml::Node::Kind::map) && !field.boolean()) return;
  TensorBoard& board = t.job.tensorboard.emplace();
  if (!field.is(yaml::Node::Kind::map)) return;
  for (const Field& entry : field.entries()) {
    const std::string& key = entry.node().key;
    if (key != "logdir" && key != "public") entry.unknown({"logdir", "public"});
    if (entry.is(yaml::Node::Kind::null)) continue;
    if (key == "logdir") board.logdir = entry.file_path(t.job.directory);
    if (key == "public") board.is_public = entry.boolean();
  }
}

Json write_tensorboard(Target t) {
  if (!t.job.tensorboard) return {};
  Json json = Json::object();
  if (!t.job.tensorboard->logdir.empty()) json["logdir"] = t.job.tensorboard->logdir;
  if (t.job.tensorboard->is_public) json["public"] = true;
  return json.empty() ? Json(true) : json;
}

}  // namespace

void read_image_defaults(const Field& field, const std::string& directory, Image& image) {
  for (const Field& entry : field.entries()) {
    const std::vector<std::string> names{"runtime", "fallback", "args"};
    if (std::ranges::count(names, entry.node().key) == 0) entry.unknown(names);
  }
  read_image_map(field, directory, image);
}

// clang-format off
std::vector<Key> resource_keys() {
  using F = const Field&;
  return {
    {"roles.*.args", "This role's own `args`.",
     [](F f, Target t) { t.role.args = read_words(f); },
     [](Target t) { return when(!t.role.args.empty(), t.role.args); }},
    {"roles.*.secrets", "More `secrets`, for this role alone.",
     [](F f, Target t) { t.role.secrets = read_secret_variables(f, t.job.directory); },
     [](Target t) { return write_secret_variables(t.role.secrets); }},
    {"roles.*.image", "This role's own `image`.",
     [](F f, Target t) { t.role.image = read_image(f, t.job.directory); },
     [](Target t) { return write_image(t.role.image); }},
    {"roles.*.volumes", "More `volumes`, for this role alone. One at the same mount replaces the job's.",
     [](F f, Target t) { t.role.volumes = read_volumes(f, t.job.directory); },
     [](Target t) { return write_volumes(t.role.volumes); }},

    {"args", "Arguments for the image's entry point, or more for a `command` list.",
     [](F f, Target t) { t.job.args = read_words(f); },
     [](Target t) { return when(!t.job.args.empty(), t.job.args); }},
    {"secrets", "Variables whose values are written nowhere, such as `{TOKEN: {file: ~/.token}}`.",
     [](F f, Target t) { t.job.secrets = read_secret_variables(f, t.job.directory); },
     [](Target t) { return write_secret_variables(t.job.secrets); }},
    {"image", "The container that the ranks run in: a path, a name in a registry, or `{uri, runtime, ...}`.",
     [](F f, Target t) { t.job.image = read_image(f, t.job.directory); },
     [](Target t) { return write_image(t.job.image); }},
    {"volumes", "What the ranks see at other paths: each `NAME:/MOUNT` or `PATH:/MOUNT`, perhaps with `:ro`, or a map.",
     [](F f, Target t) { t.job.volumes = read_volumes(f, t.job.directory); },
     [](Target t) { return write_volumes(t.job.volumes); }},
    {"code", "What to take a snapshot of at submission: a folder, `{git: URL, ref: v1}` or `{rsync: SOURCE}`.",
     read_code, write_code},
    {"tensorboard", "`true`, or a map with `logdir` and `public`. Starts [TensorBoard](dashboard.md#tensorboard) beside the job.",
     read_tensorboard, write_tensorboard},
  };
}
// clang-format on

}  // namespace sgang::spec
