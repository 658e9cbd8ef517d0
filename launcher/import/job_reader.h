#pragma once

#include "launcher/import/workload.h"

namespace sgang::import {

// Translates one TFJob, PyTorchJob or MPIJob.
class JobReader {
 public:
  JobReader(const Node& manifest, Catalog& catalog, Warnings& warnings);
  Node read();

 private:
  // kubeflow.cpp: what the kinds share.

  // These follow the roles in the file.
  void set(const char* path, const Location& where, const std::string& value);
  void set_seconds(const char* path, const Field& field);
  void ignore(const char* key, std::string_view why);
  void read_run_policy(Object& policy);
  // `holder` has replicas and template. In v1alpha1 the pod's own restartPolicy counts, and later
  // the operator overwrites it.
  Pods read_pods(Object& holder, const std::string& role, const char* restart, bool early,
                 int count = 1);
  // Each entry of tfReplicaSpecs or the like, by its role.
  std::vector<std::pair<std::string, Object>> replica_specs(const char* key, const Words& roles);
  std::vector<Pods> read_roles(const char* key, const Words& names, const char* restart);
  // v1alpha1's list. `prefix` starts the name of the key for a replica's type.
  std::vector<Pods> read_early_roles(const std::string& prefix, const Words& names);
  Pods default_servers(Object& holder);
  void read_termination_policy();

  // kubeflow_kinds.cpp
  void tensorflow();
  void drop_own_tf_config(std::vector<Pods>& roles);
  void pytorch();
  void read_elastic_policy(Object& policy, int64_t pods);
  void mpi(const std::string& version);
  // v1alpha1 has one template for both, and may ask only for a total.
  Pods early_workers(int& slots);
  Pods mpi_workers(bool retries);

  Object manifest_;
  Metadata metadata_;
  Object spec_;
  Surroundings around_;
  Warnings& warnings_;
  Node job_;
  Node settings_;  // by path
  uint64_t grace_ = 0;
  bool has_default_servers_ = false;
};

}  // namespace sgang::import
