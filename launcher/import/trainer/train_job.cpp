#include "launcher/import/trainer/train_job.h"

#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "launcher/import/kubernetes/init_containers.h"
#include "launcher/import/kubernetes/pod_names.h"
#include "launcher/import/kubernetes/workload.h"
#include "launcher/import/trainer/job_set.h"
#include "launcher/import/trainer/ml_policy.h"
#include "launcher/import/trainer/standard_runtimes.h"
#include "launcher/import/trainer/torchtune.h"

namespace sgang::import {
namespace {

struct Runtime {
  Node name;
  Node spec;
  bool standard = false;
};

Runtime find_runtime(Object reference, Catalog& catalog) {
  const Field name = reference.require("name");
  const auto kind = reference.take("kind");
  const bool of_cluster =
      !kind || kind->choice({"clustertrainingruntime", "trainingruntime"}).starts_with("cluster");
  if (const auto group = reference.take("apiGroup")) group->choice({"trainer.kubeflow.org"});
  reference.finish();
  const Node* const given =
      catalog.runtime(of_cluster ? "ClusterTrainingRuntime" : "TrainingRuntime", name.text());
  if (given != nullptr) {
    return {name.node(), Object(Field(*given, ""), reference.warnings()).require("spec").node()};
  }
  if (of_cluster) return {name.node(), standard_runtime(name.node()), true};
  place_of(name).refuse("no file has the TrainingRuntime {}; name its file beside this one",
                        quote(name.text()));
}

// Gives a container the value of `from`'s key, under the name that a container has for it.
void override_key(Node& container, Object& from, const char* key, const char* name) {
  const auto field = from.take(key);
  if (!field) return;
  Node patch = map_at(place_of(*field));
  patch.children.push_back(field->node());
  patch.children[0].key = name;
  merge_patch(container, patch);
}

class TrainJobReader {
 public:
  TrainJobReader(const Node& manifest, Catalog& catalog, Warnings& warnings)
      : warnings_(warnings),
        manifest_(Field(manifest, ""), warnings),
        metadata_(read_metadata(manifest_)),
        spec_(manifest_.require("spec"), warnings),
        settings_(spec_.object("trainer")),
        runtime_(find_runtime({spec_.require("runtimeRef"), warnings}, catalog)),
        runtime_spec_(Field(runtime_.spec, "spec"), warnings),
        policy_(read_ml_policy(runtime_spec_.object("mlPolicy"))),
        set_({runtime_spec_.require("template"), warnings}),
        context_{catalog, metadata_, "node"},
        job_(map_at(manifest.location)) {}

  Node translate() {
    manifest_.require("apiVersion").choice({"trainer.kubeflow.org/v1alpha1"});
    put(job_, "name", metadata_.name);
    find_trainer();
    set_.apply_patches(spec_);
    set_.add_claimed_volumes();
    apply_initializer("dataset");
    apply_initializer("model");
    initializers_.finish();
    apply_trainer();
    policy_.kind == Kind::mpi ? add_mpi_nodes() : add_plain_nodes();
    place_claimed_volumes(job_);
    add_policies();
    settings_.finish();
    runtime_spec_.finish({ignored("podGroupPolicy", "Slurm starts all of a job at once")});
    spec_.finish({ignored("labels annotations managedBy")});
    manifest_.finish({ignored("status")});
    return std::move(job_);
  }

 private:
  using Kind = MlPolicy::Kind;

  void find_trainer() {
    trainer_ = set_.of_step("trainer");
    if (trainer_ == nullptr) trainer_ = set_.named(policy_.kind == Kind::mpi ? "launcher" : "node");
    if (trainer_ == nullptr) {
      runtime_spec_.where().refuse(
          "the runtime needs a job with the label trainer.kubeflow.org/trainjob-ancestor-step: "
          "trainer");
    }
    if (policy_.kind == Kind::mpi && trainer_->name != "node") workers_ = set_.named("node");
    for (const Field& name : set_.deciding) {
      if (name.text() == trainer_->name) return;
    }
    if (!set_.deciding.empty()) {
      place_of(set_.deciding[0]).refuse("the job that trains, {}, must decide", trainer_->name);
    }
  }

  void apply_initializer(const std::string& what) {
    Object given = initializers_.object(what);
    if (given.empty()) return;
    const std::string name = what + "-initializer";
    ReplicatedJob* const job = set_.of_step(name);
    if (job == nullptr) {
      given.where().refuse(
          "the runtime {} has no {} to fetch this; give a runtime that has, or mount it as a "
          "volume",
          quote(runtime_.name.text), name);
    }
    Node& container = job->container(name);
    if (const auto uri = given.take("storageUri")) {
      if (uri->text().starts_with("cache://"))
        place_of(*uri).refuse("the data cache is a service in Kubernetes; use a volume");
      Node variable = map_at(place_of(*uri));
      put(variable, "name", place_of(*uri), "STORAGE_URI");
      put(variable, "value", uri->node());
      Node patch = map_at(place_of(*uri));
      append(patch, "env", std::move(variable));
      merge_patch(container, patch);
    }
    override_key(container, given, "env", "env");
    if (const auto secret = given.take("secretRef")) {
      Node source = map_at(place_of(*secret));
      put(source, "secretRef", secret->node());
      append(container, "envFrom", std::move(source));
    }
    given.finish();
  }

  void apply_trainer() {
    Node& container = trainer_->container("node");
    const Node* const usual = container.find("command");
    const Words usual_command = usual != nullptr ? words_of(*usual) : Words();
    for (const char* key : {"image", "command", "args", "env"})
      override_key(container, settings_, key, key);
    override_key(container, settings_, "resourcesPerNode", "resources");
    if (workers_ != nullptr) {
      Node& theirs = workers_->container("node");
      override_key(theirs, settings_, "resourcesPerNode", "resources");
      // All the ranks run in one image, and the first would have been in the launcher's.
      if (policy_.launcher_is_node) {
        for (const char* key : {"image", "env"}) override_key(theirs, settings_, key, key);
      }
    }
    if (const auto given = settings_.take("numNodes")) policy_.nodes = given;
    if (const auto given = settings_.take("numProcPerNode")) policy_.processes = given;
    nodes_ = policy_.nodes ? policy_.nodes->count(1, most_pods) : trainer_->pods;
    count_processes(workers_ != nullptr ? workers_->container("node") : container);

    const Node* const command = container.find("command");
    const Node* const args = container.find("args");
    if (runtime_.standard && command == nullptr && args == nullptr && !settings_.take("image")) {
      runtime_.name.location.refuse(
          "the runtime {} has no program of its own; give trainer.command",
          quote(runtime_.name.text));
    }
    if (policy_.kind == Kind::torch && command && words_of(*command) == Words{"tune", "run"}) {
      const Words whole = torchtune_command({runtime_.name, usual_command,
                                             args != nullptr ? words_of(*args) : Words(), nodes_,
                                             processes_, gpus_});
      put(container, "command", list_of(command->location, whole));
    }
  }

  void count_processes(const Node& container) {
    Object holder(Field(container, "the container"), warnings_);
    const Resources resources = read_resources(holder.object("resources"));
    gpus_ = resources.gpus.count;
    const std::optional<Field>& given = policy_.processes;
    if (policy_.kind != Kind::torch && policy_.kind != Kind::mpi) {
      if (given) warn_ignored(warnings_, *given, "as for Trainer, it goes with torch or mpi");
      return;
    }
    const std::string word = given ? lower(given->text()) : "auto";
    if (!is_one_of("auto cpu gpu", word)) {
      processes_ = given->count(1, 4096);
    } else if (policy_.kind == Kind::torch && (word == "cpu" || (word == "auto" && gpus_ == 0))) {
      Resources asked;
      if (const Node* const request = find_path(container, "resources.requests.cpu"))
        asked.read("cpu", Field(*request, "cpu"), warnings_);
      processes_ = std::max(asked.cpus != 0 ? asked.cpus : resources.cpus, 1);
    } else {
      processes_ = std::max(gpus_, 1);
    }
  }

  Pods read_pods(const ReplicatedJob& job, const Scope& operators) {
    Pods pods{.role = job.name, .where = job.where, .count = nodes_};
    PodContext context = context_;
    context.operators = operators;
    const PodPolicy policy = read_template({Field(job.pod, job.name), warnings_}, context, pods,
                                           policy_.informed_containers[job.name]);
    // A Job starts a pod again under either.
    if (policy.restart) policy.restart->choice({"onfailure", "never"});
    if (policy.grace) grace_ = std::max(grace_, policy.grace->whole(0, longest));
    if (policy.deadline) limit_time(policy.deadline->whole(1, longest));
    if (job.deadline != 0) limit_time(job.deadline);
    for (const auto& [name, value] : operators) {
      if (value.for_job() != "${" + name + "}")
        pods.set_variable(name, scalar(job.where, value.for_job()));
    }
    // The cluster that the job came from may have had any release of it.
    if (runtime_.standard && !settings_.take("image") && !set_.of_step("model-initializer"))
      put(pods.keys, "image.fallback", job.where, "host");
    put(pods.keys, "restart", job.where, "on-failure");
    return pods;
  }

  // Whether the job that trains waits for its end, or for that of one which does.
  bool comes_first(const ReplicatedJob& job) const {
    return job.step.ends_with("initializer") ||
           std::ranges::any_of(set_.jobs, [&](const ReplicatedJob& other) {
             return &other > &job && std::ranges::count(other.after, job.name) > 0 &&
                    (&other == trainer_ || &other == workers_ || first_.contains(other.name));
           });
  }

  // From the last to the first, since each goes before those that are there.
  void add_earlier_jobs(Pods& pods) {
    for (const ReplicatedJob& job : std::views::reverse(set_.jobs)) {
      if (&job == trainer_ || &job == workers_) continue;
      if (!comes_first(job) || job.pods != 1) {
        job.where.refuse(
            "the job {} cannot be honoured: beside the one that trains, sgang runs only single "
            "pods "
            "that it waits for, with dependsOn and the status Complete",
            quote(job.name));
      }
      first_.insert(job.name);
      Pods initializer{.role = job.name, .where = job.where};
      PodContext context = context_;
      const Words& informed = policy_.informed_containers[job.name];
      if (!informed.empty()) context.operators = policy_.variables(nodes_, gpus_);
      const PodPolicy policy =
          read_template({Field(job.pod, job.name), warnings_}, context, initializer, informed);
      for (const auto& [name, value] : context.operators)
        initializer.set_variable(name, scalar(job.where, value.for_job()));
      if (policy.deadline || job.deadline != 0)
        job.where.refuse("{} cannot have an activeDeadlineSeconds of its own", quote(job.name));
      add_initializer(pods, std::move(initializer), warnings_);
    }
  }

  void add_plain_nodes() {
    std::vector<Pods> roles{read_pods(*trainer_, policy_.variables(nodes_, gpus_))};
    replace_pod_names(metadata_.name.text, roles, "${SGANG_MASTER_ADDR}", "0-");
    Pods& pods = roles[0];
    add_earlier_jobs(pods);
    int replicas = 1;
    if (policy_.kind == Kind::jax) put(job_, "framework", job_.location, "jax");
    if (policy_.kind == Kind::torch) {
      put(job_, "framework", job_.location, "pytorch");
      put(job_, "launch", job_.location, "per-node");
      const auto launcher = pods.launcher();
      if (launcher && launcher->per_node != 0) processes_ = launcher->per_node;
      // A program that may be the pod's only process keeps all of its threads.
      const bool several =
          launcher || (policy_.processes && to_number<int>(policy_.processes->text()));
      if (several && gpus_ % processes_ == 0) replicas = processes_;
      if (replicas != processes_)
        pods.set_variable("PET_NPROC_PER_NODE", scalar(pods.where, std::to_string(processes_)));
    }
    add_nodes(job_, pods, replicas);
  }

  void add_mpi_nodes() {
    Pods launcher = read_pods(*trainer_, {});
    launcher.count = 1;
    Pods workers{.count = 0};
    if (workers_ != nullptr) {
      workers = read_pods(*workers_, {});
      workers.count -= static_cast<int>(policy_.launcher_is_node);
    } else if (nodes_ > 1) {
      trainer_->where.refuse(
          "on several nodes, a runtime with mpi needs a launcher and a job named node");
    }
    move_init_containers(launcher, workers);
    workers = merge_launcher(std::move(launcher), std::move(workers), policy_.launcher_is_node,
                             warnings_);
    workers.role = "node";
    add_earlier_jobs(workers);
    const int count = workers.count;
    add_launched(job_, std::move(workers), processes_, spec::Framework::mpi, warnings_);
    if (find_path(job_, "roles.node.replicas")->text == std::to_string(count) &&
        find_path(job_, "roles.node.per_node") == nullptr) {
      put(job_, "roles.node.per_node", job_.location, 1);
    }
    if (policy_.other_mpi) put(job_, "srun.mpi", place_of(*policy_.other_mpi), "pmi2");
  }

  void limit_time(uint64_t seconds) { deadline_ = std::min(deadline_.value_or(seconds), seconds); }

  void add_policies() {
    // Each restart of the JobSet gives the Job all of its retries again.
    const uint64_t restarts = (trainer_->retries + 1) * (set_.restarts + 1) - 1;
    put(job_, "restart.max", trainer_->where, std::min<uint64_t>(restarts, 1'000'000));
    const auto put_seconds = [&](const char* path, uint64_t seconds) {
      put(job_, path, job_.location, spec::format_duration(spec::Seconds(seconds)));
    };
    if (grace_ != 0) put_seconds("restart.grace", grace_);
    if (const auto limit = spec_.take("activeDeadlineSeconds"))
      limit_time(limit->whole(1, longest));
    if (deadline_) put_seconds("deadline", *deadline_);
    if (const auto suspend = spec_.take("suspend"); suspend && suspend->boolean()) {
      put(job_, "slurm.hold", place_of(*suspend), true);
      warnings_.add(suspend->node().key_location, "suspend holds the job until `scontrol release`");
    }
  }

  static constexpr uint64_t longest = 315'360'000;  // seconds

  Warnings& warnings_;
  Object manifest_;
  Metadata metadata_;
  Object spec_;
  Object settings_;  // spec.trainer
  Object initializers_ = spec_.object("initializer");
  Runtime runtime_;
  Object runtime_spec_;
  MlPolicy policy_;
  JobSet set_;
  PodContext context_;
  Node job_;
  ReplicatedJob* trainer_ = nullptr;
  ReplicatedJob* workers_ = nullptr;  // of an MPI launcher
  std::set<std::string> first_;       // the jobs that end before the trainer starts
  int nodes_ = 1;
  int processes_ = 1;  // on each node
  int gpus_ = 0;
  uint64_t grace_ = 0;
  std::optional<uint64_t> deadline_;
};

}  // namespace

Node translate_train_job(const Node& manifest, Catalog& catalog, Warnings& warnings) {
  return TrainJobReader(manifest, catalog, warnings).translate();
}

}  // namespace sgang::import
