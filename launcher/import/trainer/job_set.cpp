#include "launcher/import/trainer/job_set.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/import/kubernetes/pod.h"

namespace sgang::import {
namespace {

constexpr uint64_t most_retries = 1'000'000;
// No claim of Kubernetes' can have such a name.
constexpr std::string_view claim_prefix = "volumeClaimPolicies:";

Node* item_with(Node& list, std::string_view key, const std::string& value) {
  const auto found = std::ranges::find_if(list.children, [&](const Node& item) {
    return item.find(key) != nullptr && item.find(key)->text == value;
  });
  return found == list.children.end() ? nullptr : &*found;
}

void merge_items(Node& list, const Node& patch) {
  const char* const key = patch.key == "volumeMounts" ? "mountPath" : "name";
  const bool of_containers = is_one_of("containers initContainers", patch.key);
  for (const Node& item : patch.children) {
    const Node* const name = item.find(key);
    Node* const old = name != nullptr ? item_with(list, key, name->text) : nullptr;
    if (old == nullptr && of_containers) {
      item.location.refuse("the runtime's pod has none of that name in {}", patch.key);
    } else if (old == nullptr) {
      list.children.push_back(item);
    } else if (of_containers) {
      merge_patch(*old, item);
    } else {
      *old = item;
    }
  }
}

Node& pod_spec(ReplicatedJob& job) { return spec::entry(job.pod, "spec", job.where); }

}  // namespace

void merge_patch(Node& base, const Node& patch) {
  if (patch.kind != Node::Kind::map) patch.location.refuse("this must be a map of keys and values");
  for (const Node& change : patch.children) {
    if (change.kind == Node::Kind::null) continue;
    Node& slot = spec::entry(base, change.key, change.key_location);
    if (change.kind == Node::Kind::list &&
        is_one_of("containers initContainers env volumes volumeMounts imagePullSecrets",
                  change.key)) {
      slot.kind = Node::Kind::list;
      merge_items(slot, change);
    } else if (change.kind == Node::Kind::map && slot.kind == Node::Kind::map &&
               change.key != "resources") {
      merge_patch(slot, change);
    } else {
      slot = change;
    }
  }
}

Node& ReplicatedJob::container(const std::string& wanted) {
  Node* const found = item_with(spec::entry(pod_spec(*this), "containers", where), "name", wanted);
  if (found == nullptr) where.refuse("the job {} needs a container named {}", name, wanted);
  return *found;
}

JobSet::JobSet(Object holder) {
  Object set(holder.require("spec"), holder.warnings());
  holder.finish({ignored("metadata")});
  for (Object& job : set.objects("replicatedJobs")) read_job(job);

  Object startup = set.object("startupPolicy");
  // That has each wait only until those before it are ready, and not until they have ended.
  startup.finish({ignored("startupPolicyOrder", "the ranks are started together")});
  Object success = set.object("successPolicy");
  deciding = success.list("targetReplicatedJobs");
  if (const auto how = success.take("operator"); how && how->choice({"all", "any"}) == "any")
    place_of(*how).refuse("Any cannot be honoured: the job succeeds when all of its nodes have");
  success.finish();
  Object failure = set.object("failurePolicy");
  if (const auto most = failure.take("maxRestarts")) restarts = most->whole(0, most_retries);
  failure.finish({ignored("restartStrategy", "a failure restarts every rank"),
                  refused("rules", "every failure counts against restart.max")});
  for (Object& policy : set.objects("volumeClaimPolicies")) {
    for (Object& claim : policy.objects("templates")) {
      claimed_.push_back(
          Object(claim.require("metadata"), claim.warnings()).require("name").text());
      claim.object("spec").finish(
          {refused("dataSource dataSourceRef", "sgang makes no volumes; copy the data"),
           ignored("*", "the claim is a directory in checkpoint.dir")});
      claim.finish({ignored("status")});
    }
    policy.finish({ignored("retentionPolicy", "the directory stays, with the checkpoints")});
  }
  set.finish({ignored("network coordinator ttlSecondsAfterFinished managedBy suspend")});
}

void JobSet::read_job(Object& holder) {
  const Field name = holder.require("name");
  if (named(name.text()) != nullptr) place_of(name).refuse("two jobs are named {}", name.text());
  ReplicatedJob& job =
      jobs.emplace_back(ReplicatedJob{.name = name.text(), .where = holder.where()});
  Object job_template(holder.require("template"), holder.warnings());
  Object metadata = job_template.object("metadata");
  for (const Field& label : metadata.entries("labels")) {
    if (label.node().key.ends_with("/trainjob-ancestor-step")) {
      job.step = label.node().text;
    } else {
      warn_ignored(holder.warnings(), label, "it has no meaning under Slurm");
    }
  }
  metadata.finish({ignored("name annotations creationTimestamp")});
  Object batch(job_template.require("spec"), holder.warnings());
  job_template.finish();
  job.pod = batch.require("template").node();
  const auto at_once = batch.take("parallelism");
  if (at_once) job.pods = at_once->count(1, most_pods);
  if (const auto all = batch.take("completions"); all && all->count(1, most_pods) != job.pods)
    all->expected("the same as parallelism");
  if (const auto limit = batch.take("backoffLimit")) job.retries = limit->whole(0, most_retries);
  if (const auto limit = batch.take("activeDeadlineSeconds"))
    job.deadline = limit->whole(1, 315'360'000);
  batch.finish({ignored("completionMode podReplacementPolicy ttlSecondsAfterFinished suspend"),
                refused("podFailurePolicy backoffLimitPerIndex maxFailedIndexes successPolicy",
                        "every failure counts against restart.max, and every node must succeed")});
  if (const auto copies = holder.take("replicas"); copies && copies->count(0, most_pods) != 1)
    copies->expected("1; numNodes gives the number of pods");
  for (Object& earlier : holder.objects("dependsOn")) {
    const std::string other = require(earlier.require("name")).name;
    if (earlier.require("status").choice({"ready", "complete"}) == "complete")
      job.after.push_back(other);
    earlier.finish();
  }
  holder.finish({ignored("groupName")});
}

ReplicatedJob* JobSet::named(std::string_view name) {
  const auto found = std::ranges::find(jobs, name, &ReplicatedJob::name);
  return found == jobs.end() ? nullptr : &*found;
}

ReplicatedJob* JobSet::of_step(std::string_view step) {
  const auto found = std::ranges::find(jobs, step, &ReplicatedJob::step);
  return found == jobs.end() ? nullptr : &*found;
}

ReplicatedJob& JobSet::require(const Field& name) {
  if (ReplicatedJob* const job = named(name.text())) return *job;
  Words names;
  for (const ReplicatedJob& job : jobs) names.push_back(job.name);
  place_of(name).refuse("the runtime has no job {}; {}", quote(name.text()),
                        suggest(name.text(), names));
}

void JobSet::apply_patches(Object& train_job) {
  Warnings& warnings = train_job.warnings();
  for (const std::string key : {"podSpecOverrides", "podTemplateOverrides"}) {
    for (const Field& item : train_job.list(key)) {
      Object holder(item, warnings);
      holder.require("targetJobs");
      Node patch = item.node();
      remove_entry(patch, "targetJobs");
      for (Object& target : holder.objects("targetJobs")) {
        ReplicatedJob& job = require(target.require("name"));
        target.finish();
        merge_patch(key == "podSpecOverrides" ? pod_spec(job) : job.pod, patch);
      }
    }
  }
  // Steps down to a key's map, which may have metadata beside it.
  const auto below = [](Object holder, const char* key) {
    Object inner = holder.object(key);
    holder.finish({ignored("metadata")});
    return inner;
  };
  for (Object& patch : train_job.objects("runtimePatches")) {
    for (const char* key : {"manager", "time"}) patch.take(key);
    Object set = below(below(below(patch, "trainingRuntimeSpec"), "template"), "spec");
    for (Object& holder : set.objects("replicatedJobs")) {
      ReplicatedJob& job = require(holder.require("name"));
      Object batch = below(below(holder, "template"), "spec");
      if (const auto pod = batch.take("template")) merge_patch(job.pod, pod->node());
      batch.finish();
    }
    set.finish();
  }
}

void JobSet::add_claimed_volumes() {
  for (ReplicatedJob& job : jobs) {
    Node& pod = pod_spec(job);
    for (const std::string& name : claimed_) {
      if (item_with(spec::entry(pod, "volumes", job.where), "name", name) != nullptr) continue;
      bool mounted = false;
      for (const char* key : {"containers", "initContainers"}) {
        for (Node& container : spec::entry(pod, key, job.where).children) {
          mounted |= container.find("volumeMounts") != nullptr &&
                     item_with(spec::entry(container, "volumeMounts", job.where), "name", name);
        }
      }
      if (!mounted) continue;
      Node volume = map_at(job.where);
      put(volume, "name", job.where, name);
      put(volume, "persistentVolumeClaim.claimName", job.where, std::string(claim_prefix) + name);
      append(pod, "volumes", std::move(volume));
    }
  }
}

void place_claimed_volumes(Node& tree) {
  for (Node& child : tree.children) place_claimed_volumes(child);
  const Node* const claim = tree.find("name");
  if (claim == nullptr || !tree.find("mount") || !claim->text.starts_with(claim_prefix)) return;
  const std::string name = remove_entry(tree, "name").text.substr(claim_prefix.size());
  const Node* const inner = tree.find("sub_path");
  put(tree, "sub_path", tree.location, inner != nullptr ? name + "/" + inner->text : name);
  put(tree, "path", tree.location, "${SGANG_CHECKPOINT_DIR}");
}

}  // namespace sgang::import
