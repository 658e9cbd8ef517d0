#pragma once

// The objects that stand beside a job: volumes, claims, ConfigMaps, Secrets and Trainer's runtimes.

#include <map>
#include <set>

#include "launcher/import/object.h"

namespace sgang::import {

struct Metadata {
  Node name;
  std::string name_space;
  std::map<std::string, std::string> labels;
  std::map<std::string, std::string> annotations;
};
// Reads apiVersion, kind and metadata. Only a volume's labels are of use, to a claim's selector.
Metadata read_metadata(Object& manifest);

class Catalog {
 public:
  using Data = std::map<std::string, Node>;

  Catalog() = default;
  // Each of `manifests` is of a kind that it holds().
  Catalog(const std::vector<const Node*>& manifests, Warnings& warnings);
  static bool holds(std::string_view kind);

  // Null if there is none. A Secret's values are decoded.
  const Data* config_map(const std::string& name) { return find("ConfigMap", name); }
  const Data* secret(const std::string& name) { return find("Secret", name); }
  const Node* runtime(const std::string& kind, const std::string& name);
  // A job's secret for a key of a Secret. If no file has the value, a variable is to supply it.
  Node secret_key(const Node& name, const std::string& key, Warnings& warnings);

  // A job's secret that has this value, and a variable that no other has.
  Node secret_of(const std::string& owner, const std::string& key, const Node& value);

  // Gives each volume of a job's tree that has only a name the source of that claim.
  void resolve_claims(Node& job);
  // The source of each claim that is bound to one, as a site file's `volumes` would give it.
  Node claims() const;
  void warn_of_unused(Warnings& warnings) const;

  // What the files have, and sgang does not start.
  std::set<std::string> services;
  bool has_etcd = false;

 private:
  struct Volume {
    std::string name;
    std::string storage_class;
    std::string claim;
    std::map<std::string, std::string> labels;
    Words modes;
    double bytes = 0;
    Node source;
  };

  const Data* find(const std::string& kind, const std::string& name);
  void add_data(const std::string& kind, const Metadata& metadata, Object& manifest);
  void add_volume(const Metadata& metadata, Object spec);
  void add_claim(const Metadata& metadata, Object spec);
  void resolve(Node& volume);

  using Id = std::pair<std::string, std::string>;  // kind and name
  std::map<Id, const Node*> given_;
  std::set<Id> used_;
  std::map<Id, Data> data_;
  std::vector<Volume> volumes_;
  std::map<std::string, std::string> variables_;  // what each stands for
};

// The source in a PersistentVolume's spec or a pod's volume, as the keys of a job's volume. Null if
// it has none of the kinds that both may have.
Node read_storage(Object& volume, const std::string& name, Catalog& catalog);

// Nothing unless it is base64, which may be in lines.
std::optional<std::string> from_base64(std::string_view text);

}  // namespace sgang::import
