#include "launcher/import/documents.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "launcher/import/kubeflow/etcd.h"
#include "launcher/import/kubeflow/kubeflow.h"
#include "launcher/import/sbatch/sbatch.h"
#include "launcher/import/trainer/train_job.h"
#include "launcher/jobfile/shell_expansion.h"

namespace sgang::import {
namespace {

bool is_manifest(const Node& document) {
  return document.find("apiVersion") != nullptr || document.find("kind") != nullptr;
}

std::string kind_of(const Node& manifest) {
  const Node* const kind = manifest.find("kind");
  if (kind == nullptr) manifest.location.refuse("the manifest needs kind");
  return Field(*kind, "kind").text();
}

// `kubectl get` puts its objects in a List.
void add_manifest(Node manifest, const fs::path& directory, std::vector<Draft>& all) {
  if (!kind_of(manifest).ends_with("List")) return all.push_back({std::move(manifest), directory});
  for (Node& item : remove_entry(manifest, "items").children) {
    add_manifest(std::move(item), directory, all);
  }
}

void pass_over(const Node& manifest, const Catalog& catalog, Warnings& warnings) {
  const Node& kind = *manifest.find("kind");
  if (catalog.has_etcd && is_etcd(manifest)) {
    return warnings.add(
        kind.location,
        fmt::format("this {} of etcd is ignored: sgang tells the ranks where to meet", kind.text));
  }
  if (is_one_of("Namespace Service ServiceAccount Role RoleBinding ClusterRole ClusterRoleBinding "
                "StorageClass PriorityClass PodGroup NetworkPolicy ResourceQuota Ingress "
                "PodDisruptionBudget LocalQueue ClusterQueue ResourceFlavor Queue",
                kind.text)) {
    return warnings.add(
        kind.location, fmt::format("this {} is ignored: it has no meaning under Slurm", kind.text));
  }
  kind.location.refuse("sgang cannot run a {}; {}", quote(kind.text),
                       suggest(kind.text, split("TFJob PyTorchJob MPIJob TrainJob PersistentVolume "
                                                "PersistentVolumeClaim ConfigMap Secret",
                                                ' ')));
}

// `of_names` is for a map whose keys are the user's own, and so may be "env" and "value".
void collect_secret_values(Node& node, bool of_names, Words& variables) {
  if (!of_names && node.find("env") != nullptr && node.find("value") != nullptr) {
    const std::string name = node.find("env")->text;
    variables.push_back(name);
    remove_entry(node, "value");
  }
  for (Node& child : node.children) {
    collect_secret_values(child, !of_names && is_one_of("env secrets files node_setup", child.key),
                          variables);
  }
}

}  // namespace

void Documents::add_file(const std::string& path, const std::optional<spec::SourceFile>& read) {
  try {
    add_documents(path, read ? *read : spec::read_source(path));
  } catch (const InputError& error) {
    documents_.push_back({.error = error.what()});
  }
}

void Documents::add_documents(const std::string& path, const spec::SourceFile& source) {
  const auto& [text, directory] = source;
  if (is_batch_script(text, path)) {
    throw InputError(
        "{0}: this is a batch script; give it to sbatch, or make a job file of it with `sgang "
        "convert {0}`",
        path);
  }
  std::vector<Node> documents = yaml::parse_documents(text, path);
  std::vector<Node> jobs;
  for (Node& document : documents) {
    if (is_manifest(document)) {
      add_manifest(std::move(document), directory, documents_);
    } else {
      jobs.push_back(std::move(document));
    }
  }
  if (!jobs.empty()) documents_.push_back({yaml::only_document(std::move(jobs)), directory});
}

Catalog Documents::read_catalog(Warnings& warnings) const {
  std::vector<const Node*> held;
  std::set<std::string> services;
  bool has_etcd = false;
  bool has_pytorch = false;
  for (const Draft& document : documents_) {
    const Node& tree = document.tree;
    if (!is_manifest(tree)) continue;
    const std::string kind = kind_of(tree);
    if (Catalog::holds(kind)) held.push_back(&tree);
    if (const Node* const name = find_path(tree, "metadata.name"); name && kind == "Service")
      services.insert(name->text);
    has_etcd |= is_etcd(tree);
    has_pytorch |= lower(kind) == "pytorchjob";
  }
  Catalog catalog(held, warnings);
  catalog.services = std::move(services);
  // Beside any other job it is no place to meet, and so is there for the program.
  catalog.has_etcd = has_etcd && has_pytorch;
  return catalog;
}

Node Documents::claims(Warnings& warnings) const {
  for (const Draft& document : documents_) {
    if (!document.error.empty()) throw InputError("{}", document.error);
  }
  return read_catalog(warnings).claims();
}

std::vector<Draft> Documents::jobs(const Words& overrides, Warnings& warnings) const {
  // A file that could not be read may hold what the others lack.
  const auto sound = [](const Draft& draft) { return draft.error.empty(); };
  Warnings doubtful;
  Catalog catalog = read_catalog(std::ranges::all_of(documents_, sound) ? warnings : doubtful);
  std::vector<Draft> drafts;
  for (Draft draft : documents_) {
    try {
      if (is_manifest(draft.tree)) {
        const std::string kind = kind_of(draft.tree);
        if (!is_kubeflow_job(kind) && kind != "TrainJob") {
          if (!Catalog::holds(kind)) pass_over(draft.tree, catalog, warnings);
          continue;
        }
        const auto translate = kind == "TrainJob" ? translate_train_job : translate_kubeflow;
        draft = {translate(draft.tree, catalog, warnings), draft.directory, true};
      }
      if (draft.translated) spec::keep_literal(draft.tree, draft.directory);
      spec::apply_overrides(draft.tree, overrides);
      catalog.resolve_claims(draft.tree);
      drafts.push_back(std::move(draft));
    } catch (const InputError& error) {
      drafts.push_back({.error = error.what()});
    }
  }
  if (!drafts.empty() && std::ranges::all_of(drafts, sound)) catalog.warn_of_unused(warnings);
  return drafts;
}

Words remove_secret_values(Node& tree) {
  Words variables;
  collect_secret_values(tree, false, variables);
  std::set<std::string> seen;
  std::erase_if(variables, [&](const std::string& name) { return !seen.insert(name).second; });
  return variables;
}

}  // namespace sgang::import
