#include "launcher/jobfile/keys/volume_keys.h"

#include <algorithm>
#include <set>

#include "base/file.h"
#include "base/text.h"
#include "launcher/job/expand.h"
#include "launcher/jobfile/keys/secret_keys.h"

namespace sgang::spec {
namespace {

using Source = Volume::Source;

// A part of a field's text, with the field's place.
yaml::Node part_of(const Field& field, std::string_view text) {
  return {.kind = yaml::Node::Kind::scalar,
          .location = field.node().location,
          .text = std::string(trim(text))};
}

// Without "." and empty parts. Nothing if it has "..".
std::optional<std::string> tidy_path(const std::string& text) {
  std::vector<std::string> parts = split(text, '/');
  std::erase_if(parts, [](const std::string& part) { return part.empty() || part == "."; });
  if (std::ranges::count(parts, "..") > 0) return std::nullopt;
  return (text.starts_with('/') ? "/" : "") + join(parts, "/");
}

std::string read_inner_path(const Field& field) {
  const auto path = tidy_path(field.expandable());
  if (!path || path->starts_with('/')) field.expected("a relative path with no \"..\"");
  return *path;
}

std::string read_bucket_path(const Field& field) {
  std::string text = field.joined_line();
  if (text.starts_with("s3://") || text.starts_with("oss://")) text.erase(0, text.find(':') + 3);
  const auto path = tidy_path(text);
  if (!path || path->empty() || path->starts_with('/') || path->find(':') < path->find('/')) {
    // It is not shown, since it may have been written with a key in it.
    field.node().location.refuse("{} must be BUCKET or BUCKET/PREFIX", field.path());
  }
  return *path;
}

std::string read_export(const Field& field) {
  const std::string text = field.joined_line();
  const size_t colon = text.find(":/");
  const auto path = colon == std::string::npos ? std::nullopt : tidy_path(text.substr(colon + 1));
  if (colon == 0 || !path) field.expected("SERVER:/EXPORT");
  return text.substr(0, colon + 1) + *path;
}

std::vector<VolumeFile> read_files(const Field& field, const std::string& directory,
                                   const std::string& volume) {
  std::vector<VolumeFile> files;
  for (const Field& entry : field.entries()) {
    const auto name = tidy_path(entry.node().key);
    if (!name || name->empty() || name->starts_with('/')) {
      entry.node().key_location.refuse("{} cannot name a file in a volume",
                                       quote(entry.node().key));
    }
    VolumeFile& file = files.emplace_back(VolumeFile{.name = *name});
    if (const yaml::Node* hex = entry.node().find("hex")) {
      const auto bytes = from_hex(lower(hex->text));
      if (!bytes) Field(*hex, entry.path() + ".hex").expected("pairs of hexadecimal digits");
      file.content = *bytes;
    } else if (entry.is(yaml::Node::Kind::map)) {
      file.secret = read_secret(entry, directory, as_variable_name(volume + "_" + *name));
    } else if (!entry.is(yaml::Node::Kind::null)) {
      file.content = entry.text();
    }
  }
  return files;
}

unsigned read_mode(const Field& field) {
  std::string text = field.text();
  if (text.starts_with("0o")) text.erase(0, 2);
  unsigned mode = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), mode, 8);
  if (error != std::errc() || end != text.data() + text.size() || mode > 0777) {
    field.expected("permissions in octal, such as 0644");
  }
  return mode;
}

void read_source_word(const Field& field, const std::string& directory, Volume& volume) {
  const std::string text = field.text();
  if (text.starts_with("oss://")) {
    field.node().location.refuse(
        "an OSS bucket needs its endpoint: write {{mount: ..., bucket: ..., endpoint: ...}}");
  } else if (text.starts_with("s3://")) {
    volume.source = Source::bucket;
    volume.bucket.path = read_bucket_path(field);
  } else if (text.starts_with("nfs://")) {
    std::string rest = text.substr(6);
    if (const size_t slash = rest.find('/'); slash != std::string::npos) rest.insert(slash, ":");
    volume.source = Source::nfs;
    volume.nfs = read_export(Field(part_of(field, rest), field.path()));
  } else if (text.find('/') != std::string::npos || text.find_first_of(".~$") == 0) {
    volume.source = Source::path;
    volume.path = field.file_path(directory);
  } else {
    volume.name = text;
  }
}

Volume read_short_volume(const Field& field, const std::string& directory) {
  std::string text(trim(field.text()));
  Volume volume;
  if (const std::string word = lower(text); word.ends_with(":ro") || word.ends_with(":rw")) {
    volume.read_only = word.ends_with(":ro");
    text.resize(text.size() - 3);
  }
  // A default, as in ${SET:-/data}, has a colon of its own, and so has a scheme.
  size_t colon = std::string::npos;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.compare(i, 2, "${") == 0) i = std::min(text.find('}', i), text.size() - 1);
    if (text[i] == ':' && text.compare(i, 3, "://") != 0) colon = i;
  }
  if (colon == std::string::npos || trim(text.substr(0, colon)).empty()) {
    field.expected("NAME:/MOUNT or PATH:/MOUNT, with :ro after it for read-only");
  }
  volume.mount =
      read_mount(Field(part_of(field, text.substr(colon + 1)), field.path() + "'s mount"));
  read_source_word(Field(part_of(field, text.substr(0, colon)), field.path()), directory, volume);
  return volume;
}

// In a volume that may be written, a sub_path that is not there is made.
void require_sub_path_among_files(const Volume& volume, const yaml::Location& where) {
  if (volume.source != Source::files || !volume.read_only || volume.sub_path.empty() ||
      uses_variables(volume.sub_path)) {
    return;
  }
  std::vector<std::string> names;
  for (const VolumeFile& file : volume.files) {
    if ((escape_variables(file.name) + "/").starts_with(volume.sub_path + "/")) return;
    names.push_back(file.name);
  }
  where.refuse("the volume at {} has no file {}{}", volume.mount, quote(volume.sub_path),
               names.empty() ? "" : "; " + suggest(volume.sub_path, names));
}

void read_long_volume(const Field& field, const std::string& directory, Volume& volume) {
  const std::vector<std::string> names = split(
      "mount name read_only sub_path path nfs bucket endpoint region provider access_key "
      "secret_key scratch files mode",
      ' ');
  if (const yaml::Node* name = field.node().find("name")) {
    volume.name = Field(*name, field.path() + ".name").joined_line();
  }
  const std::string label = volume.name.empty() ? "volume" : volume.name;
  std::vector<std::string> sources;
  const auto choose = [&](const Field& entry, Source source) {
    volume.source = source;
    sources.push_back(entry.node().key);
  };
  for (const Field& entry : field.entries()) {
    const std::string& key = entry.node().key;
    if (std::ranges::count(names, key) == 0) entry.unknown(names);
    if (entry.is(yaml::Node::Kind::null)) continue;
    if (key == "mount") volume.mount = read_mount(entry);
    if (key == "read_only") volume.read_only = entry.boolean();
    if (key == "sub_path") volume.sub_path = read_inner_path(entry);
    if (key == "path") choose(entry, Source::path), volume.path = entry.file_path(directory);
    if (key == "nfs") choose(entry, Source::nfs), volume.nfs = read_export(entry);
    if (key == "bucket")
      choose(entry, Source::bucket), volume.bucket.path = read_bucket_path(entry);
    if (key == "endpoint") volume.bucket.endpoint = entry.joined_line();
    if (key == "region") volume.bucket.region = entry.joined_line();
    if (key == "provider") volume.bucket.provider = entry.joined_line();
    if (key == "access_key" || key == "secret_key") {
      (key == "access_key" ? volume.bucket.access_key : volume.bucket.secret_key) =
          read_secret(entry, directory, as_variable_name(label + "_" + key));
    }
    if (key == "scratch" && entry.boolean()) choose(entry, Source::scratch);
    if (key == "files")
      choose(entry, Source::files), volume.files = read_files(entry, directory, label);
    if (key == "mode") volume.mode = read_mode(entry);
  }
  const yaml::Location& where = field.node().location;
  if (sources.size() > 1) where.refuse("{} has {}; keep one", field.path(), join(sources, " and "));
  if (sources.empty() && volume.name.empty()) {
    where.refuse("{} needs a name, or one of path, nfs, bucket, scratch and files", field.path());
  }
  for (const std::string key :
       {"endpoint", "region", "provider", "access_key", "secret_key", "mode"}) {
    const yaml::Node* const given = field.node().find(key);
    if (given != nullptr && volume.source != (key == "mode" ? Source::files : Source::bucket)) {
      given->key_location.refuse("{} goes with {}", key, key == "mode" ? "files" : "bucket");
    }
  }
  if (volume.bucket.access_key.empty() != volume.bucket.secret_key.empty()) {
    where.refuse("{} needs both access_key and secret_key, or neither", field.path());
  }
  if (volume.bucket.endpoint.find('@') != std::string::npos) {
    where.refuse("{}: put the credentials in access_key and secret_key, not in endpoint",
                 field.path());
  }
}

Json write_files(const std::vector<VolumeFile>& files) {
  Json json = Json::object();
  for (const auto& [name, content, secret] : files) {
    const bool text = is_utf8(content) && content.find('\0') == std::string::npos;
    json[name] = !secret.empty() ? write_secret(secret)
                 : text          ? Json(content)
                                 : Json{{"hex", to_hex(content)}};
  }
  return json;
}

}  // namespace

std::string read_mount(const Field& field) {
  const auto path = tidy_path(field.expandable());
  if (!path || *path == "/" || (!path->starts_with('/') && !path->starts_with("${")) ||
      path->find_first_of("\r\n") != std::string::npos) {
    field.expected("an absolute path below /, with no \"..\"");
  }
  return *path;
}

std::vector<Volume> read_volumes(const Field& field, const std::string& directory) {
  std::vector<Volume> volumes;
  std::set<std::string> mounts;
  for (const Field& item : field.items()) {
    Volume volume;
    const std::vector<yaml::Node>& entries = item.node().children;
    if (!item.is(yaml::Node::Kind::map)) {
      volume = read_short_volume(item, directory);
    } else if (entries.size() == 1 && entries[0].key != "mount" && entries[0].key != "path" &&
               entries[0].text.starts_with('/')) {
      // "name: /mount", with the space that YAML takes for a map's.
      volume = read_short_volume(
          Field(part_of(item, entries[0].key + ":" + entries[0].text), item.path()), directory);
    } else {
      read_long_volume(item, directory, volume);
    }
    if (volume.mount.empty()) item.node().location.refuse("{} needs a mount", item.path());
    require_sub_path_among_files(volume, item.node().location);
    if (!mounts.insert(volume.mount).second) {
      item.node().location.refuse("two volumes are mounted at {}", volume.mount);
    }
    volumes.push_back(std::move(volume));
  }
  return volumes;
}

Volume read_named_volume(const Field& entry, const std::string& directory) {
  Volume volume{.name = entry.node().key};
  if (entry.is(yaml::Node::Kind::map)) {
    read_long_volume(entry, directory, volume);
  } else {
    read_source_word(entry, directory, volume);
  }
  if (volume.source == Source::unresolved || !volume.mount.empty() ||
      volume.name != entry.node().key) {
    entry.node().key_location.refuse(
        "{} must be a path, or a map with a source such as path or bucket, and no name or mount",
        entry.path());
  }
  return volume;
}

Json write_volume(const Volume& volume) {
  Json json;
  const auto text = [&](const char* key, const std::string& value) {
    if (!value.empty()) json[key] = value;
  };
  text("name", volume.name);
  text("mount", volume.mount);
  text("path", volume.path);
  text("nfs", volume.nfs);
  text("bucket", volume.bucket.path);
  text("endpoint", volume.bucket.endpoint);
  text("region", volume.bucket.region);
  text("provider", volume.bucket.provider);
  if (!volume.bucket.access_key.empty()) {
    json["access_key"] = write_secret(volume.bucket.access_key);
    json["secret_key"] = write_secret(volume.bucket.secret_key);
  }
  if (volume.source == Source::scratch) json["scratch"] = true;
  if (volume.source == Source::files) {
    json["files"] = write_files(volume.files);
    json["mode"] = fmt::format("{:04o}", volume.mode);
  }
  text("sub_path", volume.sub_path);
  json["read_only"] = volume.read_only;
  return json;
}

Json write_volumes(const std::vector<Volume>& volumes) {
  Json json;
  for (const Volume& volume : volumes) json.push_back(write_volume(volume));
  return json;
}

}  // namespace sgang::spec
