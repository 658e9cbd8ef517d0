// What is particular to each kind of job.

#include <algorithm>

#include "base/text.h"
#include "launcher/import/job_reader.h"
#include "launcher/job/expand.h"

namespace sgang::import {

void JobReader::tensorflow() {
  const Words names{"chief", "master", "worker", "ps", "evaluator"};
  around_.container = "tensorflow";
  const bool early = spec_.take("replicaSpecs").has_value();
  if (early) read_termination_policy();
  std::vector<Pods> roles =
      early ? read_early_roles("tf", names) : read_roles("tfReplicaSpecs", names, "never");
  if (!has_default_servers_) ignore("tfImage", "every role has an image of its own");
  if (Object board = spec_.object("tensorboard"); !board.empty()) {
    const Field directory = board.require("logDir");
    set("tensorboard.logdir", place_of(directory), spec::escape_variables(directory.text()));
    board.finish({ignored("volumes volumeMounts serviceType", "it has no pod of its own")});
  }
  if (const auto dynamic = spec_.take("enableDynamicWorker"); dynamic && dynamic->boolean()) {
    dynamic->node().key_location.refuse(
        "enableDynamicWorker cannot be honoured: a TensorFlow job keeps all of its workers");
  }
  const auto policy = spec_.take("successPolicy");
  bool all_workers = policy && !policy->text().empty() && !policy->choice({"allworkers"}).empty();
  if (all_workers && std::ranges::any_of(roles, [](const Pods& pods) {
        return pods.count > 0 && among("chief master", pods.role);
      })) {
    warn_ignored(warnings_, *policy, "as for the operator, the chief decides");
    all_workers = false;
  }
  drop_own_tf_config(roles);
  add_tensorflow(job_, std::move(roles), all_workers);
}

void JobReader::drop_own_tf_config(std::vector<Pods>& roles) {
  int64_t count = 0;
  for (const Pods& pods : roles) count += pods.count;
  for (Pods& pods : roles) {
    if (count < 2 || pods.keys.find("env") == nullptr) continue;
    const Node own = remove_entry(spec::entry(pods.keys, "env", pods.where), "TF_CONFIG");
    if (own.kind == Node::Kind::null) continue;
    warnings_.add(own.location, "TF_CONFIG is ignored: sgang sets it, as the operator would");
  }
}

void JobReader::pytorch() {
  around_.container = "pytorch";
  around_.operators = pytorch_variables();
  Object elastic = spec_.object("elasticPolicy");
  auto processes = spec_.take("nprocPerNode");
  if (const auto older = elastic.take("nProcPerNode")) {
    if (processes) older->node().key_location.refuse("spec.nprocPerNode gives this already");
    processes = older;
  }
  if (processes) around_.operators["PET_NPROC_PER_NODE"] = Phrase(processes->text());
  const bool early = spec_.take("replicaSpecs").has_value();
  if (early) {
    read_termination_policy();
    ignore("backend", "the program chooses its own");
    ignore("masterPort", "ports are chosen on the nodes");
    ignore("pytorchImage", "every role has an image of its own");
  }
  std::vector<Pods> roles =
      early ? read_early_roles("", {"master", "worker"})
            : read_roles("pytorchReplicaSpecs", {"master", "worker"}, "on-failure");
  int64_t count = 0;
  for (const Pods& pods : roles) {
    if (pods.role == "master" && pods.count > 1) pods.where.refuse("a PyTorchJob has one Master");
    count += pods.count;
  }
  // torchrun restarts its processes inside the pod, whatever becomes of the pod.
  if (const auto restarts = elastic.take("maxRestarts")) {
    set("restart.max", place_of(*restarts), std::to_string(restarts->whole(0, 1'000'000)));
    for (Pods& pods : roles) put(pods.keys, "restart", place_of(*restarts), "on-failure");
  }
  read_elastic_policy(elastic, count);
  add_pytorch(job_, std::move(roles), processes ? processes->node() : Node());
}

void JobReader::read_elastic_policy(Object& policy, int64_t pods) {
  const auto least = policy.take("minReplicas");
  const auto most = policy.take("maxReplicas");
  if (least || most) {
    // Either alone stands for both.
    const int low = (least ? least : most)->count(1, most_pods);
    const int high = (most ? most : least)->count(low, most_pods);
    if (pods < low || pods > high) {
      policy.where().refuse("the job has {}, and elasticPolicy allows {} to {}",
                            counted(pods, "replica"), low, high);
    }
    if (low != high) {
      warnings_.add(policy.where(),
                    fmt::format("minReplicas and maxReplicas are ignored: the job keeps its {}, "
                                "and restarts with as many",
                                counted(pods, "replica")));
    }
  }
  policy.finish({ignored("rdzvBackend rdzvHost rdzvPort rdzvId rdzvConf standalone",
                         "sgang tells the ranks where to meet"),
                 ignored("metrics", "the job does not scale by itself")});
}

void JobReader::mpi(const std::string& version) {
  around_.container = spec_.text("mainContainer", "mpi");
  const auto slots = spec_.take("slotsPerWorker");
  int each = slots ? slots->count(1, 4096) : 0;
  Pods workers = spec_.take("template") ? early_workers(each) : mpi_workers(version == "v2beta1");
  if (version == "v2beta1") set("restart.max", job_.location, "6");
  if (const auto flavour = spec_.take("mpiImplementation");
      flavour && flavour->choice({"openmpi", "intel", "mpich"}) != "openmpi") {
    set("srun.mpi", place_of(*flavour), "pmi2");
  }
  ignore("sshAuthMountPath", "Slurm starts the ranks, with no ssh");
  for (const char* key :
       {"launcherCreationPolicy", "launcherOnMaster", "launcherResources", "mountsOnLauncher"}) {
    ignore(key, "the launcher takes no allocation");
  }
  add_launched(job_, std::move(workers), std::max(each, 1), spec::Framework::mpi, warnings_);
}

Pods JobReader::early_workers(int& slots) {
  Pods pods = read_pods(spec_, "worker", "on-failure", true);
  set("restart.max", job_.location, "6");
  const std::string type = spec_.text("processingResourceType", "nvidia.com/gpu");
  int& units = type == "cpu" ? pods.resources.cpus : pods.resources.gpus.count;
  for (const std::string key : {"gpus", "processingUnits"}) {
    const auto given = spec_.take(key + "PerNode");
    const auto total = spec_.take(key);
    if (given && !total) warn_ignored(warnings_, *given, "it goes with " + key);
    if (!total) continue;
    ignore("replicas", key + " decides");
    const int all = total->count(1, most_pods);
    units = std::min(given ? given->count(1, 4096) : 8, all);
    if (all % units != 0) total->expected(fmt::format("a multiple of a node's {}", units));
    pods.count = all / units;
  }
  if (slots == 0) slots = units;
  return pods;
}

Pods JobReader::mpi_workers(bool retries) {
  std::optional<Pods> launcher;
  Pods workers{.count = 0};
  for (auto& [role, holder] : replica_specs("mpiReplicaSpecs", {"launcher", "worker"})) {
    if (role == "launcher") {
      launcher = read_pods(holder, role, retries ? "on-failure" : "never", false);
    } else {
      workers = read_pods(holder, role, "never", false, 0);
    }
    holder.finish();
  }
  if (!launcher) spec_.where().refuse("mpiReplicaSpecs needs a Launcher");
  if (launcher->count != 1) launcher->where.refuse("an MPIJob has one Launcher");
  const bool joins = spec_.is_true("runLauncherAsWorker");
  // v2beta1's launcher is a batch Job, which starts a new pod under Never too.
  if (retries) put(launcher->keys, "restart", launcher->where, "on-failure");
  return merge_launcher(*std::move(launcher), std::move(workers), joins, warnings_);
}

}  // namespace sgang::import
