#include "launcher/import/trainer/ml_policy.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::import {
namespace {

void read_torch_policy(Object& torch, MlPolicy& policy) {
  policy.processes = torch.take("numProcPerNode");
  Object injection = torch.object("envInjection");
  for (Object& target : injection.objects("targets")) {
    Words& names = policy.informed_containers[target.require("jobName").text()];
    for (const Field& name : target.list("containerNames")) names.push_back(name.text());
    target.finish();
  }
  injection.finish();
  torch.finish({refused("elasticPolicy", "Trainer has never run one either; give numNodes")});
}

void read_mpi_policy(Object& mpi, MlPolicy& policy) {
  // Trainer takes 1, which is the default, for one on each GPU.
  if (const auto slots = mpi.take("numProcPerNode"); slots && slots->count(1, 4096) > 1)
    policy.processes = slots;
  policy.launcher_is_node = mpi.is_true("runLauncherAsNode");
  if (const auto flavour = mpi.take("mpiImplementation");
      flavour && flavour->choice({"openmpi", "intel", "mpich"}) != "openmpi") {
    policy.other_mpi = flavour;
  }
  mpi.finish({ignored("sshAuthMountPath", "Slurm starts the ranks, with no ssh")});
}

}  // namespace

MlPolicy read_ml_policy(Object policy) {
  using Kind = MlPolicy::Kind;
  MlPolicy result{.nodes = policy.take("numNodes")};
  for (const auto& [key, kind] : {std::pair("torch", Kind::torch),
                                  {"mpi", Kind::mpi},
                                  {"jax", Kind::jax},
                                  {"xgboost", Kind::xgboost}}) {
    const auto field = policy.take(key);
    if (!field) continue;
    Object source(*field, policy.warnings());
    if (result.kind != Kind::plain) source.where().refuse("mlPolicy takes one framework");
    result.kind = kind;
    if (kind == Kind::torch) {
      read_torch_policy(source, result);
    } else if (kind == Kind::mpi) {
      read_mpi_policy(source, result);
    } else {
      source.finish();
    }
  }
  if (const auto flux = policy.take("flux")) {
    flux->node().key_location.refuse(
        "flux cannot be honoured: Slurm starts the ranks; use a runtime with mpi");
  }
  policy.finish();
  return result;
}

Scope MlPolicy::variables(int node_count, int gpus) const {
  if (kind == Kind::mpi) return {};
  const Phrase index = Phrase::variable("SGANG_NODE_RANK");
  const Phrase address = Phrase::variable("SGANG_MASTER_ADDR");
  const Phrase port = Phrase::variable("SGANG_MASTER_PORT");
  Scope scope{{"JOB_COMPLETION_INDEX", index}};
  const auto as_sgang_sets = [&](std::string_view names) {
    for (const std::string& name : split(names, ' ')) scope[name] = Phrase::variable(name);
  };
  if (kind == Kind::torch) {
    as_sgang_sets("PET_NNODES PET_NPROC_PER_NODE PET_NODE_RANK PET_MASTER_ADDR PET_MASTER_PORT");
  } else if (kind == Kind::jax) {
    as_sgang_sets("JAX_COORDINATOR_ADDRESS");
    scope["JAX_NUM_PROCESSES"] = Phrase::variable("SGANG_NODES");
    scope["JAX_PROCESS_ID"] = index;
  } else if (kind == Kind::xgboost) {
    scope["DMLC_TRACKER_URI"] = address;
    scope["DMLC_TRACKER_PORT"] = port;
    scope["DMLC_TASK_ID"] = index;
    scope["DMLC_NUM_WORKER"] = Phrase(std::to_string(node_count * std::max(gpus, 1)));
  }
  return scope;
}

}  // namespace sgang::import
