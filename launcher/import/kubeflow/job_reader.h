#pragma once

#include "base/text.h"
#include "launcher/import/kubernetes/workload.h"

namespace sgang::import {

// Reads what a TFJob, a PyTorchJob and an MPIJob have in common. kubeflow.cpp has the rest.
class JobReader {
 public:
  JobReader(const Node& manifest, Catalog& catalog, Warnings& warnings);
  // Reads the run policy, reports the keys that nothing has read, and returns the job file's tree.
  Node finish();

  std::string kind() { return lower(manifest_.text("kind")); }
  const std::string& version() const { return version_; }
  Object& spec() { return spec_; }
  PodContext& context() { return context_; }
  Warnings& warnings() { return warnings_; }
  Node& job() { return job_; }
  bool has_default_servers() const { return has_default_servers_; }

  // Sets a key of the job. It is written after the roles.
  void set(const char* path, const Location& where, const std::string& value);
  void ignore(const char* key, std::string_view why);
  // `holder` has replicas and template. In v1alpha1 the pod's own restartPolicy counts, and later
  // the operator overwrites it.
  Pods read_pods(Object& holder, const std::string& role, const char* restart, bool early,
                 int count = 1);
  // Each entry of tfReplicaSpecs or the like, by its role.
  std::vector<std::pair<std::string, Object>> replica_specs(const char* key, const Words& roles);
  std::vector<Pods> read_roles(const char* key, const Words& names, const char* restart);
  // v1alpha1's list. `prefix` starts the name of the key for a replica's type.
  std::vector<Pods> read_early_roles(const std::string& prefix, const Words& names);
  void read_termination_policy();

 private:
  void set_seconds(const char* path, const Field& field);
  void read_run_policy(Object& policy);
  Pods default_servers(Object& holder);

  Object manifest_;
  Metadata metadata_;
  Object spec_;
  PodContext context_;
  Warnings& warnings_;
  Node job_;
  std::string version_;
  Node settings_;  // by path
  uint64_t grace_ = 0;
  bool has_default_servers_ = false;
};

}  // namespace sgang::import
