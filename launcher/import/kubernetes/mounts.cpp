// A pod's volumes, where its container mounts them.

#include <algorithm>

#include "base/file.h"
#include "base/text.h"
#include "launcher/import/kubernetes/pod.h"
#include "launcher/job/expand.h"

namespace sgang::import {
namespace {

// YAML writes 0644 and JSON 420.
std::string octal_mode(const Field& field) {
  return field.text().starts_with('0') ? field.text() : fmt::format("0{:o}", field.whole(0, 0777));
}

std::string as_directory(const Node& file) { return (fs::path(file.key) / "").lexically_normal(); }

// One ConfigMap can be a pod's volume many times, and each volume can have many mounts.
void count_files(const Node& volume, const Location& where, size_t& bytes) {
  constexpr size_t most = size_t{2} << 20;
  constexpr size_t for_each_file = 32;
  const Node* const files = volume.find("files");
  if (files == nullptr) return;
  for (const Node& file : files->children) {
    bytes += for_each_file + file.key.size() + file.text.size();
    for (const Node& part : file.children) bytes += part.text.size();
  }
  if (bytes > most) {
    where.refuse(
        "the pod's volumes repeat their files past the limit of {} MiB; mount each ConfigMap or "
        "Secret once",
        most >> 20);
  }
}

// Returns the volume with only the files that lie under the sub-path `inner`.
Node narrowed(const Node& volume, const std::string& inner) {
  const Node* const files = volume.find("files");
  if (files == nullptr || inner.empty() || spec::uses_variables(inner)) return volume;
  const std::string wanted = (fs::path(spec::expand(inner, {})) / "").lexically_normal();
  // They are in order, each with a "/" after its name.
  auto file = std::ranges::lower_bound(files->children, wanted, {}, as_directory);
  Node kept = map_at(files->location);
  for (; file != files->children.end() && as_directory(*file).starts_with(wanted); ++file) {
    kept.children.push_back(*file);
  }
  // The job's own check then suggests one of the files.
  if (kept.children.empty()) return volume;
  Node result = map_at(volume.location);
  for (const Node& entry : volume.children)
    put_entry(result, entry.key, &entry == files ? kept : entry);
  return result;
}

// Adds the files of a ConfigMap or a Secret.
void add_files(Object source, const Field& name, bool is_secret, Catalog& catalog, Node& volume) {
  const Catalog::Data* const data =
      is_secret ? catalog.secret(name.text()) : catalog.config_map(name.text());
  const char* const kind = is_secret ? "Secret" : "ConfigMap";
  const bool optional = source.is_true("optional");
  const Location& where = place_of(name);
  std::vector<std::pair<std::string, std::string>> wanted;  // key and path
  std::optional<Field> mode;
  const auto usual_mode = source.take("defaultMode");
  const auto mode_text = [](const std::optional<Field>& field) {
    return field ? octal_mode(*field) : "0644";
  };
  for (Object& item : source.objects("items")) {
    wanted.emplace_back(item.require("key").text(), item.require("path").text());
    const auto own = item.take("mode");
    item.finish();
    if (wanted.size() > 1 && mode_text(own ? own : usual_mode) != mode_text(mode)) {
      item.where().refuse(
          "all of a volume's files have one mode here; mount this one from a volume of its own");
    }
    mode = own ? own : usual_mode;
  }
  if (wanted.empty()) mode = usual_mode;
  source.finish();
  if (data == nullptr) {
    source.warnings().add(
        where,
        fmt::format("no file has the {} {}, so {}", kind, quote(name.text()),
                    optional ? "it gives no files" : "the site file must name it as a volume"));
    if (!optional) return put(volume, "name", name.node());
  }
  std::map<std::string, Node> by_path;
  for (const Node& file : remove_entry(volume, "files").children)
    by_path[as_directory(file)] = file;
  if (data != nullptr && wanted.empty()) {
    for (const auto& [key, value] : *data) wanted.emplace_back(key, key);
  }
  for (const auto& [key, path] : wanted) {
    if (data != nullptr && data->contains(key)) {
      Node file = is_secret ? catalog.secret_key(name.node(), key, source.warnings())
                            : file_content(data->at(key));
      file.key = path;
      file.key_location = file.location;
      const std::string place = as_directory(file);
      by_path[place] = std::move(file);
    } else if (!optional) {
      where.refuse("the {} {} has no key {}", kind, quote(name.text()), quote(key));
    }
  }
  Node files = map_at(where);
  for (auto& [place, file] : by_path) files.children.push_back(std::move(file));
  put(volume, "files", std::move(files));
  if (mode) put(volume, "mode", place_of(*mode), octal_mode(*mode));
}

bool add_files_of(Object& holder, const char* secret_name, Catalog& catalog, Node& volume) {
  for (const bool is_secret : {false, true}) {
    const auto field = holder.take(is_secret ? "secret" : "configMap");
    if (!field) continue;
    Object source(*field, holder.warnings());
    const Field name = source.require(is_secret ? secret_name : "name");
    add_files(std::move(source), name, is_secret, catalog, volume);
    return true;
  }
  return false;
}

void add_projected(Object projected, Catalog& catalog, Node& volume) {
  put(volume, "files", map_at(projected.where()));
  for (Object& source : projected.objects("sources")) {
    add_files_of(source, "name", catalog, volume);
    source.finish({refused("*", "only a ConfigMap or a Secret can give files")});
  }
  if (const Node* const missing = volume.find("name")) {
    missing->location.refuse("no file has {}; name its file beside this one", quote(missing->text));
  }
  if (const auto mode = projected.take("defaultMode"); mode && volume.find("mode") == nullptr) {
    put(volume, "mode", place_of(*mode), octal_mode(*mode));
  }
  projected.finish();
}

// As the keys of a job's volume, without its mount.
Node read_pod_volume(Object& volume, const Node& name, Catalog& catalog) {
  Warnings& warnings = volume.warnings();
  Node result = map_at(volume.where());
  if (const auto field = volume.take("persistentVolumeClaim")) {
    Object claim(*field, warnings);
    put(result, "name", claim.require("claimName").node());
    if (claim.is_true("readOnly")) put(result, "read_only", claim.where(), true);
    claim.finish();
  } else if (const auto projected = volume.take("projected")) {
    add_projected({*projected, warnings}, catalog, result);
  } else if (!add_files_of(volume, "secretName", catalog, result)) {
    const Node source = read_storage(volume, name.text, catalog);
    put(result, "name", name);
    for (const Node& entry : source.children) put_entry(result, entry.key, entry);
    // Kubernetes treats a volume with no source as an emptyDir.
    if (source.kind == Node::Kind::null) {
      volume.object("emptyDir")
          .finish({ignored("medium sizeLimit", "the node provides the space")});
      put(result, "scratch", volume.where(), true);
    }
  }
  volume.finish({refused("*", "sgang has no such volume; use a claim that the site file names")});
  if (result.find("files") != nullptr) put(result, "read_only", volume.where(), true);
  return result;
}

}  // namespace

Node file_content(const Node& bytes) {
  if (is_utf8(bytes.text) && bytes.text.find('\0') == std::string::npos) return bytes;
  Node content = map_at(bytes.location);
  put(content, "hex", bytes.location, to_hex(bytes.text));
  return content;
}

PodVolumes::PodVolumes(Object& pod, Catalog& catalog) {
  size_t declared_bytes = 0;
  for (Object& volume : pod.objects("volumes")) {
    const Field name = volume.require("name");
    if (!unused_.emplace(name.text(), volume.where()).second) {
      place_of(name).refuse("two volumes are named {}", quote(name.text()));
    }
    volumes_[name.text()] = read_pod_volume(volume, name.node(), catalog);
    count_files(volumes_[name.text()], volume.where(), declared_bytes);
    names_.push_back(name.text());
  }
}

void PodVolumes::read_mounts(Object& container, const Scope& scope, Pods& pods) {
  for (Object& mount : container.objects("volumeMounts")) {
    const Field name = mount.require("name");
    if (!volumes_.contains(name.text())) {
      place_of(name).refuse("the pod has no volume {}{}", quote(name.text()),
                            names_.empty() ? "" : "; " + suggest(name.text(), names_));
    }
    unused_.erase(name.text());
    Phrase inner(mount.text("subPath"));
    if (const auto expression = mount.take("subPathExpr"))
      inner = substitute_in(*expression, scope);
    Node volume = narrowed(volumes_.at(name.text()), inner.for_job());
    count_files(volume, mount.where(), mounted_bytes_);
    const Field path = mount.require("mountPath");
    volume.location = place_of(path);
    put(volume, "mount", volume.location,
        spec::escape_variables((fs::path("/") / path.text()).native()));
    if (mount.is_true("readOnly")) put(volume, "read_only", volume.location, true);
    if (inner.size() > 0) put(volume, "sub_path", volume.location, inner.for_job());
    mount.finish({ignored("mountPropagation recursiveReadOnly")});
    // The ranks of a node communicate through /dev/shm, so each must not get its own.
    const bool plain_memory =
        volume.find("scratch") != nullptr ||
        (volume.find("path") != nullptr && volume.find("path")->text.starts_with("/dev/shm"));
    if (is_one_of("/dev/shm /dev/shm/", path.text()) && plain_memory) {
      container.warnings().add(volume.location,
                               "the volume at /dev/shm is ignored: the ranks use their node's");
    } else {
      append(pods.keys, "volumes", std::move(volume));
    }
  }
}

void PodVolumes::warn_of_unused(Warnings& warnings) const {
  for (const auto& [name, where] : unused_) {
    warnings.add(where, fmt::format("the volume {} is ignored: nothing mounts it", quote(name)));
  }
}

}  // namespace sgang::import
