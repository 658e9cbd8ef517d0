#pragma once

// Init containers, as the programs of `node_setup`. Until the job is put together, each role's pods
// hold their own under that key.

#include "launcher/import/kubernetes/pod.h"

namespace sgang::import {

// `container` has its name as its role.
void add_init_container(Pods& pods, Pods container, const PodContext& context, Warnings& warnings);
// For a pod of its own that ends before the others start. Its init containers come along.
void add_initializer(Pods& pods, Pods initializer, Warnings& warnings);
// An MPI launcher has no pod here, so its workers run its init containers.
void move_init_containers(Pods& launcher, Pods& workers);

// For a role whose pod is all the ranks of a node: they share its emptyDirs, and one fills them.
void share_pod_on_node(Node& role);
// Moves the programs out of each role, to the job's `node_setup`.
void gather_programs(Node& roles, Node& job);

}  // namespace sgang::import
