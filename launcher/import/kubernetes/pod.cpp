#include "launcher/import/kubernetes/pod.h"

#include <algorithm>

#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "launcher/command/launch_search.h"
#include "launcher/import/kubernetes/init_containers.h"
#include "launcher/job/expand.h"

namespace sgang::import {
namespace {

constexpr std::string_view placing =
    "Slurm places the job; choose with --set slurm.partition=... or slurm.constraint=...";
constexpr std::string_view as_yourself = "the job runs as you";

Object main_container(Object& pod, const std::string& name) {
  std::vector<Object> all = pod.objects("containers");
  if (all.empty()) pod.require("containers").expected("a list of one container");
  if (all.size() > 1) {
    Object& other = all[all[0].text("name") == name || all[1].text("name") != name ? 1 : 0];
    other.where().refuse(
        "a second container, {}, cannot be honoured: start it from the command, or leave it out",
        quote(other.text("name")));
  }
  return all[0];
}

// The line of `sh -c LINE`, if it starts a launcher. As a line for bash, it needs no launcher to be
// installed.
std::optional<std::string> launching_line(const std::vector<Phrase>& words) {
  if (words.size() < 3 ||
      !is_one_of("sh bash", fs::path(words[0].for_bash()).filename().native())) {
    return std::nullopt;
  }
  std::string options;
  for (size_t i = 1; i + 1 < words.size(); ++i) {
    const std::string word = words[i].for_bash();
    if (!word.starts_with('-') || word.find_first_not_of("-celuvx") != std::string::npos) return {};
    options += word;
  }
  const std::string line = words.back().for_bash();
  if (options.find('c') == std::string::npos || spec::find_launchers(line).empty()) return {};
  const bool login = options.find('l') != std::string::npos;
  std::erase_if(options, [](char c) { return c == '-' || c == 'c' || c == 'l'; });
  return (login ? ". /etc/profile; " : "") + (options.empty() ? "" : "set -" + options + "; ") +
         line;
}

void read_command(Object& container, const Scope& scope, Pods& pods) {
  std::vector<Field> fields = container.list("command");
  const bool has_command = !fields.empty();
  for (Field& argument : container.list("args")) fields.push_back(std::move(argument));
  if (fields.empty()) return;
  std::vector<Phrase> words;
  Node list = list_of(fields[0].node().location, {});
  for (const Field& field : fields) {
    words.push_back(substitute_in(field, scope));
    list.children.push_back(scalar(place_of(field), words.back().for_job()));
  }
  if (const auto line = launching_line(words)) {
    put(pods.keys, "command", fields.back().node().location, *line);
  } else {
    put(pods.keys, has_command ? "command" : "args", std::move(list));
  }
}

// From the text of a Secret of the type kubernetes.io/dockerconfigjson.
bool read_registry_login(const Node& config, Catalog& catalog, Node& image) {
  const std::string uri = image.find("uri")->text;
  const auto host_of = [](std::string name) {
    if (name.find("://") != std::string::npos) name.erase(0, name.find("://") + 3);
    name.resize(std::min(name.find('/'), name.size()));
    return name.ends_with("docker.io") ? "docker.io" : name;
  };
  const bool has_host =
      uri.find('/') != std::string::npos && uri.find_first_of(".:") < uri.find('/');
  try {
    const Json auths = parse_json(config.text).at("auths");
    for (const auto& [registry, entry] : auths.items()) {
      if (host_of(registry) != (has_host ? host_of(uri) : "docker.io")) continue;
      const std::string both = from_base64(entry.value("auth", "")).value_or("");
      const size_t colon = both.find(':');
      for (const auto& [key, part] :
           {std::pair("username", both.substr(0, colon)), {"password", both.substr(colon + 1)}}) {
        const Node value = scalar(config.location, entry.value(key, part));
        put(image, key, catalog.secret_of("registry", key, value));
      }
      return true;
    }
  } catch (const std::exception&) {
    // The parser's own words would show a part of it.
    config.location.refuse("this is not the JSON that `docker login` writes");
  }
  return false;
}

// A pod's logins are for any of its images, so only the one that trains is expected to have one.
void read_image(Object& pod, Object& container, bool trains, Catalog& catalog, Pods& pods) {
  const auto uri = container.take("image");
  const auto workdir = container.take("workingDir");
  if (workdir && !workdir->text().empty()) {
    put(pods.keys, "workdir", place_of(*workdir), spec::escape_variables(workdir->text()));
  }
  // Kubernetes needs one, but on Slurm a job may well run on its nodes' own software.
  if (!uri) return;
  Node image = map_at(place_of(*uri));
  put(image, "uri", place_of(*uri), uri->text());
  if (pods.keys.find("workdir") == nullptr) put(image, "workdir", place_of(*uri), true);
  for (Object& reference : pod.objects("imagePullSecrets")) {
    const Field name = reference.require("name");
    reference.finish();
    const Catalog::Data* const data = catalog.secret(name.text());
    const bool found = data != nullptr && data->contains(".dockerconfigjson") &&
                       read_registry_login(data->at(".dockerconfigjson"), catalog, image);
    if (!found && trains) {
      pod.warnings().add(place_of(name),
                         fmt::format("{} in imagePullSecrets is ignored: no file has such a Secret "
                                     "with a login for the image's registry",
                                     quote(name.text())));
    }
  }
  put(pods.keys, "image", std::move(image));
}

Metadata read_pod_metadata(const Object& metadata) {
  Metadata result;
  Object copy = metadata;
  for (const Field& one : copy.entries("labels")) result.labels[one.node().key] = one.node().text;
  for (const Field& one : copy.entries("annotations")) {
    result.annotations[one.node().key] = one.node().text;
  }
  metadata.finish({ignored("name namespace labels annotations creationTimestamp")});
  return result;
}

struct PodReader {
  Object& pod;
  const Metadata& metadata;
  PodVolumes volumes;

  void read_container(Object& container, bool trains, const PodContext& context, Pods& pods) {
    container.take("name");
    pods.resources = read_resources(container.object("resources"));
    read_image(pod, container, trains, context.catalog, pods);
    const Scope scope = read_environment(container, metadata, context, pods);
    read_command(container, scope, pods);
    volumes.read_mounts(container, scope, pods);
    container.finish({
        ignored("imagePullPolicy", "an image is fetched once for each job"),
        ignored("ports", "ports are chosen on the nodes"),
        ignored("securityContext", as_yourself),
        ignored("livenessProbe readinessProbe startupProbe", "sgang watches the ranks itself"),
        ignored("terminationMessagePath terminationMessagePolicy stdin stdinOnce tty resizePolicy"),
        refused("lifecycle", "use the job file's node_setup and teardown; see `sgang convert`"),
        refused("volumeDevices", "a job gets no block devices"),
    });
  }
};

}  // namespace

std::optional<spec::Launcher> Pods::launcher() const {
  const Node* command = keys.find("command");
  if (command == nullptr) command = keys.find("args");
  if (command == nullptr) return std::nullopt;
  spec::SearchSetting setting;
  if (const Node* const env = keys.find("env")) {
    for (const Node& one : env->children) {
      if (to_number<int>(one.text)) setting.environment[one.key] = one.text;
    }
  }
  spec::Command written{.script = command->text};
  for (const Node& word : command->children)
    written.arguments.push_back(spec::expand_known(word.text, setting.environment));
  const spec::Launches launches = spec::find_launches(written, std::move(setting));
  if (launches.all.empty() || (launches.optional && !launches.all_direct())) return std::nullopt;
  return launches.largest().launcher;
}

const Location& Pods::command_location() const {
  const Node* const command = keys.find(keys.find("command") != nullptr ? "command" : "args");
  return command != nullptr ? command->location : where;
}

void Pods::set_variables(std::vector<Variable> variables) {
  std::map<std::string, const Variable*> last;
  for (const Variable& variable : variables) last[variable.name] = &variable;
  for (Node& section : keys.children) {
    if (section.key != "env" && section.key != "secrets") continue;
    std::erase_if(section.children, [&](const Node& old) { return last.contains(old.key); });
  }
  for (Variable& variable : variables) {
    if (last.at(variable.name) != &variable) continue;
    Node& value = variable.value;
    value.key = variable.name;
    value.key_location = value.location;
    Node& section = spec::entry(keys, variable.is_secret ? "secrets" : "env", value.location);
    section.kind = Node::Kind::map;
    section.children.push_back(std::move(value));
  }
}

void Pods::default_variable(const std::string& name, const std::string& value) {
  for (const char* key : {"env", "secrets"}) {
    if (keys.find(key) != nullptr && keys.find(key)->find(name) != nullptr) return;
  }
  set_variable(name, scalar(where, value));
}

PodPolicy read_template(Object pod_template, const PodContext& context, Pods& pods,
                        const Words& informed) {
  const Metadata metadata = read_pod_metadata(pod_template.object("metadata"));
  Object pod(pod_template.require("spec"), pod_template.warnings());
  pod_template.finish();
  Object container = main_container(pod, context.container);
  PodReader reader{pod, metadata, PodVolumes(pod, context.catalog)};
  reader.read_container(container, true, context, pods);
  for (Object& first : pod.objects("initContainers")) {
    if (const auto restart = first.take("restartPolicy")) {
      restart->node().key_location.refuse(
          "an init container with a restartPolicy is a second container, which cannot be honoured: "
          "start it from the command, or leave it out");
    }
    Pods own{.role = first.require("name").text(), .where = first.where()};
    PodContext seen = context;
    if (std::ranges::count(informed, own.role) == 0) seen.operators.clear();
    reader.read_container(first, false, seen, own);
    for (const auto& [name, value] : seen.operators)
      own.set_variable(name, scalar(own.where, value.for_job()));
    add_init_container(pods, std::move(own), context, pod.warnings());
  }
  reader.volumes.warn_of_unused(pod.warnings());
  PodPolicy policy{pod.take("restartPolicy"), pod.take("terminationGracePeriodSeconds"),
                   pod.take("activeDeadlineSeconds")};
  pod.finish({
      ignored("nodeSelector nodeName affinity tolerations topologySpreadConstraints", placing),
      ignored("priorityClassName priority preemptionPolicy", "use --set slurm.qos=..."),
      ignored("securityContext serviceAccountName serviceAccount automountServiceAccountToken",
              as_yourself),
      ignored("hostNetwork hostIPC hostPID hostUsers shareProcessNamespace dnsPolicy dnsConfig "
              "hostname subdomain setHostnameAsFQDN enableServiceLinks",
              "the ranks share their node's network, names and processes"),
      ignored("schedulerName schedulingGates runtimeClassName readinessGates overhead os "
              "imagePullSecrets"),
      refused("hostAliases", "the ranks use their node's /etc/hosts"),
      refused("resourceClaims resources", "ask under the container's resources"),
  });
  return policy;
}

}  // namespace sgang::import
