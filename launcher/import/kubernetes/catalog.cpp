#include "launcher/import/kubernetes/catalog.h"

#include <sodium/utils.h>

#include <algorithm>

#include "base/text.h"
#include "launcher/import/kubernetes/resources.h"
#include "launcher/job/expand.h"
#include "launcher/jobfile/keys/secret_keys.h"

namespace sgang::import {
namespace {

using Labels = std::map<std::string, std::string>;

// In this order, since each may refer to those before it.
constexpr std::string_view held_kinds =
    "Secret ConfigMap PersistentVolume PersistentVolumeClaim ClusterTrainingRuntime "
    "TrainingRuntime";
constexpr const char* class_annotation = "volume.beta.kubernetes.io/storage-class";

Labels read_labels(Object& object, std::string_view key) {
  Labels labels;
  for (const Field& entry : object.entries(key)) labels[entry.node().key] = entry.node().text;
  return labels;
}

Words read_modes(Object& spec) {
  Words modes;
  for (const Field& mode : spec.list("accessModes")) modes.push_back(mode.text());
  std::ranges::sort(modes);
  return modes;
}

double read_size(Object amounts) {
  const auto size = amounts.take("storage");
  amounts.finish();
  return size ? quantity_in(*size) : 0;
}

std::string read_class(const Metadata& metadata, Object& spec) {
  if (const auto mode = spec.take("volumeMode"); mode && mode->text() == "Block") {
    place_of(*mode).refuse("a block device cannot be a job's volume");
  }
  return spec.text("storageClassName", spec::value_of(metadata.annotations, class_annotation));
}

struct Requirement {
  std::string key;
  std::string test;
  Words values;

  bool met_by(const Labels& labels) const {
    const auto label = labels.find(key);
    const bool found =
        label != labels.end() && (test.ends_with("exists") || test.ends_with("exist") ||
                                  std::ranges::count(values, label->second) > 0);
    return found == (test == "in" || test == "exists");
  }
};

std::vector<Requirement> read_selector(Object selector) {
  std::vector<Requirement> all;
  for (const auto& [key, value] : read_labels(selector, "matchLabels")) {
    all.push_back({key, "in", {value}});
  }
  for (Object& one : selector.objects("matchExpressions")) {
    all.push_back({one.require("key").text(),
                   one.require("operator").choice({"in", "notin", "exists", "doesnotexist"})});
    for (const Field& value : one.list("values")) all.back().values.push_back(value.text());
    one.finish();
  }
  selector.finish();
  return all;
}

}  // namespace

std::optional<std::string> from_base64(std::string_view text) {
  std::string bytes(text.size(), '\0');
  size_t size = 0;
  if (!text.empty() && ::sodium_base642bin(reinterpret_cast<uint8_t*>(bytes.data()), bytes.size(),
                                           text.data(), text.size(), " \r\n", &size, nullptr,
                                           sodium_base64_VARIANT_ORIGINAL) != 0) {
    return std::nullopt;
  }
  bytes.resize(size);
  return bytes;
}

Metadata read_metadata(Object& manifest) {
  manifest.require("apiVersion").text();
  const bool is_volume = manifest.require("kind").text().starts_with("PersistentVolume");
  Object metadata(manifest.require("metadata"), manifest.warnings());
  Metadata result;
  if (const auto prefix = metadata.take("generateName"); prefix && !metadata.take("name")) {
    const std::string text = prefix->text();
    result.name = scalar(place_of(*prefix), text.substr(0, text.find_last_not_of('-') + 1));
    manifest.warnings().add(prefix->node().key_location,
                            "generateName adds nothing here: the name is " + result.name.text);
  } else {
    // Take "namespace" first, or the error for a missing name would call it a misspelling.
    Object known = metadata;
    known.take("namespace");
    const Field name = known.require("name");
    metadata.take("name");
    result.name = scalar(place_of(name), name.text());
  }
  // These are read from a copy, so that they are still warned about.
  Object copy = metadata;
  result.name_space = copy.text("namespace", "default");
  result.labels = read_labels(is_volume ? metadata : copy, "labels");
  result.annotations = read_labels(copy, "annotations");
  metadata.finish(
      {ignored("namespace labels annotations uid resourceVersion generation selfLink "
               "creationTimestamp managedFields ownerReferences finalizers")});
  return result;
}

bool Catalog::holds(std::string_view kind) { return is_one_of(held_kinds, kind); }

Catalog::Catalog(const std::vector<const Node*>& manifests, Warnings& warnings) {
  for (const std::string& kind : split(held_kinds, ' ')) {
    for (const Node* node : manifests) {
      if (node->find("kind")->text != kind) continue;
      Object manifest(Field(*node, ""), warnings);
      const Metadata metadata = read_metadata(manifest);
      if (const auto [first, added] = given_.try_emplace({kind, metadata.name.text}, node);
          !added) {
        if (same_value(*first->second, *node)) continue;
        metadata.name.location.refuse("another {} has this name, at {}", kind,
                                      first->second->location.text());
      }
      // The job that refers to a runtime reads it.
      if (kind.ends_with("Runtime")) {
        manifest.require("spec");
      } else if (kind == "PersistentVolume") {
        add_volume(metadata, {manifest.require("spec"), warnings});
      } else if (kind == "PersistentVolumeClaim") {
        add_claim(metadata, {manifest.require("spec"), warnings});
      } else {
        add_data(kind, metadata, manifest);
      }
      manifest.finish({ignored("status immutable")});
    }
  }
}

void Catalog::add_data(const std::string& kind, const Metadata& metadata, Object& manifest) {
  const bool is_secret = kind == "Secret";
  if (is_secret) manifest.take("type");
  Data& data = data_[{kind, metadata.name.text}];
  for (const bool encoded : {true, false}) {
    const char* const key = encoded == is_secret ? "data" : is_secret ? "stringData" : "binaryData";
    for (const Field& entry : manifest.entries(key)) {
      const Node& node = entry.node();
      if (!node.children.empty()) node.key_location.refuse("{} must be text", entry.path());
      const auto value = encoded ? from_base64(node.text) : node.text;
      if (!value) {
        node.location.refuse("{} is not base64; plain text goes under {}", entry.path(),
                             is_secret ? "stringData" : "data");
      }
      data[node.key] = scalar(node.location, *value);
    }
  }
}

void Catalog::add_volume(const Metadata& metadata, Object spec) {
  volumes_.push_back({.name = metadata.name.text,
                      .storage_class = read_class(metadata, spec),
                      .claim = spec.object("claimRef").text("name"),
                      .labels = metadata.labels,
                      .modes = read_modes(spec),
                      .bytes = read_size(spec.object("capacity")),
                      .source = read_storage(spec, metadata.name.text, *this)});
  const Unread idle = ignored("persistentVolumeReclaimPolicy mountOptions nodeAffinity");
  if (volumes_.back().source.kind != Node::Kind::null) return spec.finish({idle});
  spec.finish({idle, ignored("*", "sgang cannot mount it, so the site file must name the claim")});
}

// As Kubernetes binds it: to the volume that is named, or else to the smallest free one that fits.
void Catalog::add_claim(const Metadata& metadata, Object spec) {
  const std::string& name = metadata.name.text;
  const std::string wanted = spec.text("volumeName");
  const std::string storage_class = read_class(metadata, spec);
  const Words modes = read_modes(spec);
  const std::vector<Requirement> selector = read_selector(spec.object("selector"));
  Object resources = spec.object("resources");
  const double bytes = read_size(resources.object("requests"));
  resources.finish({ignored("limits")});
  spec.finish({refused("dataSource dataSourceRef", "sgang makes no volumes; copy the data")});

  Volume* best = nullptr;
  for (Volume& volume : volumes_) {
    if (wanted.empty() ? volume.claim == name : volume.name == wanted) {
      best = &volume;
      break;
    }
    const auto met = [&](const Requirement& one) { return one.met_by(volume.labels); };
    if (wanted.empty() && volume.claim.empty() && volume.storage_class == storage_class &&
        volume.bytes >= bytes && std::ranges::includes(volume.modes, modes) &&
        std::ranges::all_of(selector, met) && (best == nullptr || volume.bytes < best->bytes)) {
      best = &volume;
    }
  }
  if (best != nullptr && (best->claim.empty() || best->claim == name)) {
    best->claim = name;
    return;
  }
  spec.warnings().add(
      metadata.name.location,
      fmt::format("no free PersistentVolume in these files has the class, labels, "
                  "size and access modes that {} claims, so the site file must name it",
                  quote(name)));
}

const Catalog::Data* Catalog::find(const std::string& kind, const std::string& name) {
  used_.insert({kind, name});
  const auto found = data_.find({kind, name});
  return found == data_.end() ? nullptr : &found->second;
}

const Node* Catalog::runtime(const std::string& kind, const std::string& name) {
  used_.insert({kind, name});
  const auto found = given_.find({kind, name});
  return found == given_.end() ? nullptr : found->second;
}

Node Catalog::secret_of(const std::string& owner, const std::string& key, const Node& value) {
  const std::string meaning = join({owner, key, value.text}, "\n");
  std::string variable = spec::as_variable_name(owner + "_" + key);
  while (variables_.try_emplace(variable, meaning).first->second != meaning) variable += '_';
  Node result = map_at(value.location);
  put(result, "env", value.location, variable);
  if (value.kind != Node::Kind::null) put(result, "value", value);
  return result;
}

Node Catalog::secret_key(const Node& name, const std::string& key, Warnings& warnings) {
  const Data* const data = secret(name.text);
  if (data == nullptr) {
    Node result = secret_of(name.text, key, {.location = name.location});
    warnings.add(
        name.location,
        fmt::format("no file has the Secret {}, so its key {} comes from ${} at submission",
                    quote(name.text), quote(key), result.find("env")->text));
    return result;
  }
  const auto value = data->find(key);
  if (value == data->end()) {
    name.location.refuse("the Secret {} has no key {}", quote(name.text), quote(key));
  }
  if (value->second.text.find('\0') != std::string::npos) {
    value->second.location.refuse("a secret cannot hold a NUL; put it in a file, and mount that");
  }
  return secret_of(name.text, key, value->second);
}

void Catalog::resolve(Node& volume) {
  Node resolved = volume;
  if (volume.kind == Node::Kind::scalar) {
    const Words parts = split(volume.text, ':');
    if (parts.size() != 2 && (parts.size() != 3 || !is_one_of("ro rw", lower(parts[2])))) return;
    resolved = map_at(volume.location);
    put(resolved, "name", volume.location, trim(parts[0]));
    put(resolved, "mount", volume.location, trim(parts[1]));
    if (lower(parts.back()) == "ro") put(resolved, "read_only", volume.location, true);
  }
  const auto has = [&](const char* key) { return resolved.find(key) != nullptr; };
  const auto sources = {"path", "nfs", "bucket", "scratch", "files"};
  if (!has("name") || std::ranges::any_of(sources, has)) return;
  const std::string name = resolved.find("name")->text;
  const Id claim{"PersistentVolumeClaim", name};
  used_.insert(claim);
  // With no such claim, a volume of that name stands for it.
  const auto found =
      std::ranges::find(volumes_, name, given_.contains(claim) ? &Volume::claim : &Volume::name);
  if (found == volumes_.end()) return;
  used_.insert({"PersistentVolume", found->name});
  for (const Node& entry : found->source.children) put_entry(resolved, entry.key, entry);
  volume = std::move(resolved);
}

void Catalog::resolve_claims(Node& job) {
  for (Node& section : job.children) {
    for (Node& child : section.children) {
      if (section.key == "volumes" && section.kind == Node::Kind::list) resolve(child);
      if (is_one_of("roles node_setup", section.key)) resolve_claims(child);
    }
  }
}

Node Catalog::claims() const {
  Node all = map_at({});
  for (const Volume& volume : volumes_) {
    if (volume.source.children.empty()) continue;
    put_entry(all, volume.claim.empty() ? volume.name : volume.claim, volume.source);
  }
  return all;
}

void Catalog::warn_of_unused(Warnings& warnings) const {
  for (const auto& [id, node] : given_) {
    if (used_.contains(id)) continue;
    warnings.add(node->location, fmt::format("no job uses the {} {}", id.first, quote(id.second)));
  }
}

}  // namespace sgang::import
