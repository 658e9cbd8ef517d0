#pragma once

// Pods as ranks. A pod may hold several, which then share its resources.

#include "launcher/import/kubernetes/pod.h"

namespace sgang::import {

// Each of these adds `roles`, the pods' keys and any `framework` to a job's tree.

void add_plain(Node& job, const Pods& pods);
// Each pod is a node, with that many replicas.
void add_nodes(Node& job, const Pods& pods, int replicas);

// `all_workers` is the success policy of that name.
void add_tensorflow(Node& job, std::vector<Pods> roles, bool all_workers);

// `processes` is nprocPerNode, or null.
void add_pytorch(Node& job, std::vector<Pods> roles, const Node& processes);
// What the operator would tell each of a PyTorchJob's pods.
Scope pytorch_variables();

// The workers of an MPIJob, with their launcher's command. With `joins` it is one of them.
Pods merge_launcher(Pods launcher, Pods workers, bool joins, Warnings& warnings);
// For a launcher that would start `slots` ranks in each worker. `workers` has its command.
void add_launched(Node& job, Pods workers, int slots, spec::Framework framework,
                  Warnings& warnings);

}  // namespace sgang::import
