#include "launcher/import/kubeflow/kubeflow.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/import/kubeflow/elastic.h"
#include "launcher/import/kubeflow/etcd.h"
#include "launcher/import/kubeflow/job_reader.h"
#include "launcher/import/kubernetes/init_containers.h"
#include "launcher/job/expand.h"

namespace sgang::import {
namespace {

void drop_own_tf_config(JobReader& reader, std::vector<Pods>& roles) {
  int64_t count = 0;
  for (const Pods& pods : roles) count += pods.count;
  for (Pods& pods : roles) {
    if (count < 2 || pods.keys.find("env") == nullptr) continue;
    const Node own = remove_entry(spec::entry(pods.keys, "env", pods.where), "TF_CONFIG");
    if (own.kind == Node::Kind::null) continue;
    reader.warnings().add(own.location,
                          "TF_CONFIG is ignored: sgang sets it, as the operator would");
  }
}

void read_tfjob(JobReader& reader) {
  const Words names{"chief", "master", "worker", "ps", "evaluator"};
  reader.context().container = "tensorflow";
  const bool early = reader.spec().take("replicaSpecs").has_value();
  if (early) reader.read_termination_policy();
  std::vector<Pods> roles = early ? reader.read_early_roles("tf", names)
                                  : reader.read_roles("tfReplicaSpecs", names, "never");
  if (!reader.has_default_servers()) reader.ignore("tfImage", "every role has an image of its own");
  if (Object board = reader.spec().object("tensorboard"); !board.empty()) {
    const Field directory = board.require("logDir");
    reader.set("tensorboard.logdir", place_of(directory), spec::escape_variables(directory.text()));
    board.finish({ignored("volumes volumeMounts serviceType", "it has no pod of its own")});
  }
  if (const auto dynamic = reader.spec().take("enableDynamicWorker");
      dynamic && dynamic->boolean()) {
    dynamic->node().key_location.refuse(
        "enableDynamicWorker cannot be honoured: a TensorFlow job keeps all of its workers");
  }
  const auto policy = reader.spec().take("successPolicy");
  bool all_workers = policy && !policy->text().empty() && !policy->choice({"allworkers"}).empty();
  if (all_workers && std::ranges::any_of(roles, [](const Pods& pods) {
        return pods.count > 0 && is_one_of("chief master", pods.role);
      })) {
    warn_ignored(reader.warnings(), *policy, "as for the operator, the chief decides");
    all_workers = false;
  }
  drop_own_tf_config(reader, roles);
  add_tensorflow(reader.job(), std::move(roles), all_workers);
}

void read_pytorchjob(JobReader& reader) {
  reader.context().container = "pytorch";
  reader.context().operators = pytorch_variables();
  Object elastic = reader.spec().object("elasticPolicy");
  if (!elastic.empty())
    reader.context().operators.merge(elastic_variables(reader.job().find("name")->text));
  auto processes = reader.spec().take("nprocPerNode");
  if (const auto older = elastic.take("nProcPerNode")) {
    if (processes) older->node().key_location.refuse("spec.nprocPerNode gives this already");
    processes = older;
  }
  if (processes) reader.context().operators["PET_NPROC_PER_NODE"] = Phrase(processes->text());
  const bool early = reader.spec().take("replicaSpecs").has_value();
  if (early) {
    reader.read_termination_policy();
    reader.ignore("backend", "the program chooses its own");
    reader.ignore("masterPort", "ports are chosen on the nodes");
    reader.ignore("pytorchImage", "every role has an image of its own");
  }
  std::vector<Pods> roles =
      early ? reader.read_early_roles("", {"master", "worker"})
            : reader.read_roles("pytorchReplicaSpecs", {"master", "worker"}, "on-failure");
  for (const Pods& pods : roles) {
    if (pods.role == "master" && pods.count > 1) pods.where.refuse("a PyTorchJob has one Master");
    if (reader.context().catalog.has_etcd) require_no_use_of_etcd(pods);
  }
  // torchrun restarts its processes inside the pod, whatever becomes of the pod.
  if (const auto restarts = elastic.take("maxRestarts")) {
    reader.set("restart.max", place_of(*restarts), std::to_string(restarts->whole(0, 1'000'000)));
    for (Pods& pods : roles) put(pods.keys, "restart", place_of(*restarts), "on-failure");
  }
  read_elastic_policy(reader, elastic, roles);
  add_pytorch(reader.job(), std::move(roles), processes ? processes->node() : Node());
}

// v1alpha1 has one template for the launcher and the workers, and may ask only for a total.
Pods early_workers(JobReader& reader, int& slots) {
  Pods pods = reader.read_pods(reader.spec(), "worker", "on-failure", true);
  reader.set("restart.max", reader.job().location, "6");
  const std::string type = reader.spec().text("processingResourceType", "nvidia.com/gpu");
  int& units = type == "cpu" ? pods.resources.cpus : pods.resources.gpus.count;
  for (const std::string key : {"gpus", "processingUnits"}) {
    const auto given = reader.spec().take(key + "PerNode");
    const auto total = reader.spec().take(key);
    if (given && !total) warn_ignored(reader.warnings(), *given, "it goes with " + key);
    if (!total) continue;
    reader.ignore("replicas", key + " decides");
    const int all = total->count(1, most_pods);
    units = std::min(given ? given->count(1, 4096) : 8, all);
    if (all % units != 0) total->expected(fmt::format("a multiple of a node's {}", units));
    pods.count = all / units;
  }
  if (slots == 0) slots = units;
  return pods;
}

Pods mpi_workers(JobReader& reader, bool retries) {
  std::optional<Pods> launcher;
  Pods workers{.count = 0};
  for (auto& [role, holder] : reader.replica_specs("mpiReplicaSpecs", {"launcher", "worker"})) {
    if (role == "launcher") {
      launcher = reader.read_pods(holder, role, retries ? "on-failure" : "never", false);
    } else {
      workers = reader.read_pods(holder, role, "never", false, 0);
    }
    holder.finish();
  }
  if (!launcher) reader.spec().where().refuse("mpiReplicaSpecs needs a Launcher");
  if (launcher->count != 1) launcher->where.refuse("an MPIJob has one Launcher");
  const bool joins = reader.spec().is_true("runLauncherAsWorker");
  // v2beta1's launcher is a batch Job, which starts a new pod under Never too.
  if (retries) put(launcher->keys, "restart", launcher->where, "on-failure");
  move_init_containers(*launcher, workers);
  return merge_launcher(*std::move(launcher), std::move(workers), joins, reader.warnings());
}

void read_mpijob(JobReader& reader) {
  reader.context().container = reader.spec().text("mainContainer", "mpi");
  const auto slots = reader.spec().take("slotsPerWorker");
  int each = slots ? slots->count(1, 4096) : 0;
  Pods workers = reader.spec().take("template")
                     ? early_workers(reader, each)
                     : mpi_workers(reader, reader.version() == "v2beta1");
  if (reader.version() == "v2beta1") reader.set("restart.max", reader.job().location, "6");
  if (const auto flavour = reader.spec().take("mpiImplementation");
      flavour && flavour->choice({"openmpi", "intel", "mpich"}) != "openmpi") {
    reader.set("srun.mpi", place_of(*flavour), "pmi2");
  }
  reader.ignore("sshAuthMountPath", "Slurm starts the ranks, with no ssh");
  for (const char* key :
       {"launcherCreationPolicy", "launcherOnMaster", "launcherResources", "mountsOnLauncher"}) {
    reader.ignore(key, "the launcher takes no allocation");
  }
  add_launched(reader.job(), std::move(workers), std::max(each, 1), spec::Framework::mpi,
               reader.warnings());
}

}  // namespace

bool is_kubeflow_job(std::string_view kind) {
  return is_one_of("tfjob pytorchjob mpijob", lower(kind));
}

Node translate_kubeflow(const Node& manifest, Catalog& catalog, Warnings& warnings) {
  JobReader reader(manifest, catalog, warnings);
  const std::string kind = reader.kind();
  if (kind == "tfjob") {
    read_tfjob(reader);
  } else if (kind == "pytorchjob") {
    read_pytorchjob(reader);
  } else {
    read_mpijob(reader);
  }
  return reader.finish();
}

}  // namespace sgang::import
