#pragma once

// A runtime's mlPolicy: how its nodes work together, and what Trainer tells them.

#include "launcher/import/kubernetes/variables.h"
#include "launcher/import/object.h"

namespace sgang::import {

struct MlPolicy {
  enum class Kind : uint8_t { plain, torch, mpi, jax, xgboost };

  Kind kind = Kind::plain;
  std::optional<Field> nodes;
  std::optional<Field> processes;
  bool launcher_is_node = false;
  std::optional<Field> other_mpi;                    // an implementation that is not Open MPI
  std::map<std::string, Words> informed_containers;  // by job: they get torch's variables too

  // `gpus` is those of a node.
  Scope variables(int node_count, int gpus) const;
};

MlPolicy read_ml_policy(Object policy);

}  // namespace sgang::import
