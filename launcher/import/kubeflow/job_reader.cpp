#include "launcher/import/kubeflow/job_reader.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::import {
namespace {

// The first operator supplied the program of a server that had no template.
constexpr const char* default_server =
    "import json, os, tensorflow as tf\n"
    "config = json.loads(os.environ['TF_CONFIG'])\n"
    "server = getattr(tf.train, 'Server', None) or tf.distribute.Server\n"
    "server(tf.train.ClusterSpec(config['cluster']), 'ps', config['task']['index']).join()\n";

}  // namespace

JobReader::JobReader(const Node& manifest, Catalog& catalog, Warnings& warnings)
    : manifest_(Field(manifest, ""), warnings),
      metadata_(read_metadata(manifest_)),
      spec_(manifest_.require("spec"), warnings),
      context_{catalog, metadata_},
      warnings_(warnings),
      job_(map_at(manifest.location)) {
  const Field version = manifest_.require("apiVersion");
  const Words parts = split(version.text(), '/');
  if (parts.size() != 2 || !is_one_of("kubeflow.org tensorflow.org mlkube.io", parts[0]) ||
      !is_one_of("v1alpha1 v1alpha2 v1beta1 v1beta2 v1 v2beta1 v2", parts[1])) {
    version.expected("kubeflow.org/v1, or v1alpha1, v1alpha2, v1beta1, v1beta2 or v2beta1 of it");
  }
  manifest_.finish({ignored("status")});
  put(job_, "name", metadata_.name);
  version_ = parts[1] == "v2" ? "v2beta1" : parts[1];
}

Node JobReader::finish() {
  // Before v1 these stood in the spec itself.
  read_run_policy(spec_);
  Object policy = spec_.object("runPolicy");
  read_run_policy(policy);
  const Unread idle = ignored(
      "cleanPodPolicy cleanupPodPolicy ttlSecondsAfterFinished schedulingPolicy schedulerName "
      "managedBy RuntimeId");
  policy.finish({idle});
  spec_.finish({idle});
  for (const Node& setting : settings_.children) put(job_, setting.key, setting);
  return std::move(job_);
}

void JobReader::set(const char* path, const Location& where, const std::string& value) {
  put_entry(settings_, path, scalar(where, value));
}

void JobReader::set_seconds(const char* path, const Field& field) {
  const spec::Seconds seconds(std::max<uint64_t>(field.whole(0, 315'360'000), 1));
  set(path, place_of(field), spec::format_duration(seconds));
}

void JobReader::ignore(const char* key, std::string_view why) {
  if (const auto field = spec_.take(key)) warn_ignored(warnings_, *field, why);
}

void JobReader::read_run_policy(Object& policy) {
  if (const auto limit = policy.take("backoffLimit")) {
    set("restart.max", place_of(*limit), std::to_string(limit->whole(0, 1'000'000)));
  }
  if (const auto seconds = policy.take("activeDeadlineSeconds")) set_seconds("deadline", *seconds);
  if (const auto suspend = policy.take("suspend"); suspend && suspend->boolean()) {
    set("slurm.hold", place_of(*suspend), "true");
    warnings_.add(suspend->node().key_location, "suspend holds the job until `scontrol release`");
  }
}

Pods JobReader::read_pods(Object& holder, const std::string& role, const char* restart, bool early,
                          int count) {
  Pods pods{.role = role, .where = holder.where(), .count = count};
  if (const auto replicas = holder.take("replicas")) pods.count = replicas->count(0, most_pods);
  const PodPolicy policy = read_template({holder.require("template"), warnings_}, context_, pods);
  const auto given = early ? policy.restart : holder.take("restartPolicy");
  std::string word = given ? given->choice({"always", "onfailure", "never", "exitcode"}) : restart;
  if (policy.restart && !early && lower(policy.restart->text()) != folded(word)) {
    warn_ignored(warnings_, *policy.restart, "as for the operator, it belongs beside replicas");
  }
  word = word == "onfailure" ? "on-failure" : word == "exitcode" ? "exit-code" : word;
  put(pods.keys, "restart", given ? place_of(*given) : pods.where, word);
  if (policy.grace && policy.grace->whole(0, 315'360'000) >= grace_) {
    grace_ = policy.grace->whole(0, 315'360'000);
    set_seconds("restart.grace", *policy.grace);
  }
  if (policy.deadline) set_seconds("deadline", *policy.deadline);
  return pods;
}

std::vector<std::pair<std::string, Object>> JobReader::replica_specs(const char* key,
                                                                     const Words& roles) {
  std::vector<std::pair<std::string, Object>> all;
  for (const Field& entry : spec_.require(key).entries()) {
    const std::string role = lower(entry.node().key);
    if (std::ranges::count(roles, role) == 0) entry.unknown(roles);
    if (std::ranges::any_of(all, [&](const auto& other) { return other.first == role; })) {
      entry.node().key_location.refuse("the role {} is given twice", role);
    }
    all.emplace_back(role, Object(entry, warnings_));
  }
  return all;
}

std::vector<Pods> JobReader::read_roles(const char* key, const Words& names, const char* restart) {
  std::vector<Pods> roles;
  for (auto& [role, holder] : replica_specs(key, names)) {
    roles.push_back(read_pods(holder, role, restart, false));
    holder.finish({ignored("imagePullPolicy", "an image is fetched once for each job")});
  }
  return roles;
}

std::vector<Pods> JobReader::read_early_roles(const std::string& prefix, const Words& names) {
  std::vector<Pods> roles;
  for (Object& holder : spec_.objects("replicaSpecs")) {
    const auto type = holder.take(prefix + "ReplicaType");
    const std::string role = type ? type->choice(names) : "master";
    if (std::ranges::count(roles, role, &Pods::role) > 0) {
      holder.where().refuse("the role {} is given twice", role);
    }
    roles.push_back(role == "ps" && !holder.take("template")
                        ? default_servers(holder)
                        : read_pods(holder, role, "on-failure", true));
    holder.take("isDefaultPS");
    holder.finish({ignored("tfPort masterPort", "ports are chosen on the nodes")});
  }
  return roles;
}

Pods JobReader::default_servers(Object& holder) {
  Pods pods{.role = "ps", .where = holder.where()};
  if (const auto replicas = holder.take("replicas")) pods.count = replicas->count(0, most_pods);
  put(pods.keys, "image.uri", pods.where, spec_.text("tfImage", "tensorflow/tensorflow:1.3.0"));
  put(pods.keys, "command", list_of(pods.where, {"python", "-c", default_server}));
  put(pods.keys, "restart", pods.where, "on-failure");
  has_default_servers_ = true;
  return pods;
}

void JobReader::read_termination_policy() {
  Object policy = spec_.object("terminationPolicy");
  for (const char* key : {"chief", "master"}) {
    Object chief = policy.object(key);
    if (chief.empty()) continue;
    const auto index =
        chief.take(key == std::string_view("chief") ? "replicaIndex" : "replicaRank");
    const Field name = chief.require("replicaName");
    chief.finish();
    set("success", place_of(name),
        fmt::format("{}-{}", lower(name.text()), index ? index->count(0, most_pods) : 0));
  }
  policy.finish();
}

}  // namespace sgang::import
