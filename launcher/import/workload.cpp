#include "launcher/import/workload.h"

#include <algorithm>

#include "base/memory.h"
#include "base/text.h"
#include "launcher/spec/expand.h"
#include "launcher/spec/shell_words.h"

namespace sgang::import {
namespace {

// `ranks` share each pod's resources. `pinned` gives each pod a node.
Node role_of(const Pods& pods, int ranks, bool pinned) {
  const auto& [cpus, mebibytes, gpus] = pods.resources;
  const Location& where = pods.where;
  if (gpus.count % ranks != 0) {
    where.refuse("a pod's {} cannot be divided among its {} ranks", counted(gpus.count, "GPU"),
                 ranks);
  }
  Node role = map_at(where);
  put(role, "replicas", where, int64_t{pods.count} * ranks);
  if (pinned) put(role, "per_node", where, ranks);
  if (cpus != 0) put(role, "cpus", where, divide_up(cpus, ranks));
  if (gpus.count != 0) {
    put(role, "gpus", where,
        fmt::format("{}{}{}", gpus.type, gpus.type.empty() ? "" : ":", gpus.count / ranks));
  }
  if (mebibytes != 0) {
    put(role, "memory", where, spec::format_memory(spec::Mebibytes{divide_up(mebibytes, ranks)}));
  }
  for (const Node& entry : pods.keys.children) {
    if (entry.kind == Node::Kind::scalar || !entry.children.empty()) role.children.push_back(entry);
  }
  if (role.find("image") != nullptr) put(role, "image.writable", where, true);
  return role;
}

// What all roles agree on is written once, where --set reaches it.
void add_roles(Node& job, Node roles) {
  put(job, "roles", map_at(roles.location));
  for (const std::string key :
       {"image", "workdir", "volumes", "secrets", "env", "command", "args", "restart"}) {
    const Node* const first = roles.children.at(0).find(key);
    const auto agrees = [&](const Node& role) {
      return role.find(key) != nullptr && same_value(*role.find(key), *first);
    };
    if (first == nullptr || !std::ranges::all_of(roles.children, agrees)) continue;
    put(job, key == "restart" ? "restart.policy" : key, *first);
    for (Node& role : roles.children) remove_entry(role, key);
  }
  put(job, "roles", std::move(roles));
}

// Rank 0 comes first. A role with no pods is left out.
void arrange(const Node& job, std::vector<Pods>& roles) {
  std::erase_if(roles, [](const Pods& pods) { return pods.count == 0; });
  if (roles.empty()) job.location.refuse("the job has no replicas");
  const auto chief = std::ranges::find_if(
      roles, [](const Pods& pods) { return among("chief master", pods.role); });
  if (chief != roles.end()) std::rotate(roles.begin(), chief, chief + 1);
}

// How many processes torchrun would start in a pod. 1 for a program that starts its own.
int processes_in(const Pods& pods, const Node& setting) {
  const auto launcher = pods.launcher();
  const int gpus = pods.resources.gpus.count;
  if (launcher && launcher->per_node != 0) return launcher->per_node;
  if (setting.kind != Node::Kind::null && !among("auto cpu gpu", lower(setting.text))) {
    if (spec::parse_whole(setting.text).value_or(0) == 0) {
      Field(setting, "nprocPerNode").expected("a number from 1, auto, cpu or gpu");
    }
    return Field(setting, "nprocPerNode").count(1, 4096);
  }
  if (!launcher) return 1;
  // torchrun would count the node's CPUs, and not the pod's.
  const std::string word = lower(setting.text);
  const bool by_cpus = word == "cpu" || (word == "auto" && gpus == 0);
  return std::max(by_cpus ? pods.resources.cpus : gpus, 1);
}

// The operator's Service gives each pod such a name.
void warn_of_pod_names(const Node& job, const std::vector<Pods>& roles, const Node& node,
                       Warnings& warnings) {
  for (const Pods& pods : roles) {
    const std::string name = fmt::format("{}-{}-0", job.find("name")->text, pods.role);
    if (node.text.find(name) == std::string::npos) continue;
    warnings.add(node.location, name + " is no host's name here; use $(MASTER_ADDR)");
  }
  for (const Node& child : node.children) {
    if (child.key != "secrets" && child.key != "volumes") {
      warn_of_pod_names(job, roles, child, warnings);
    }
  }
}

// The entry point would start the launcher in every rank, so it gets the launcher's program.
void unwrap_args(Pods& pods) {
  const auto launcher = pods.launcher();
  if (!launcher || pods.keys.find("command") != nullptr) return;
  const Location where = pods.command_location();
  if (const std::string obstacle = launcher->obstacle(); !obstacle.empty()) {
    where.refuse("{}", obstacle);
  }
  Node args = remove_entry(pods.keys, "args");
  if (launcher->starts != spec::Launcher::Starts::program) {
    return put(pods.keys, "command", std::move(args));
  }
  put(pods.keys, "args", list_of(where, launcher->target));
  for (const auto& [name, value] : launcher->environment) {
    pods.set_variable(name, scalar(where, value));
  }
}

// These only prepare the shell, or print, so it does no harm that every rank runs them.
bool is_harmless(const Words& words) {
  return among(
             ". : [ [[ } alias case cd date declare done echo elif esac exit export false fi for "
             "hostname local ls module popd printenv printf pushd pwd readonly set shift shopt "
             "sleep source test trap true ulimit umask unset until wait which while",
             words[0]) ||
         (words.size() > 1 && words[1] == "activate");
}

// The launcher's pod would have run the rest of its line once.
void warn_of_other_commands(const Pods& pods, const std::string& launcher, Warnings& warnings) {
  const Node* const command = pods.keys.find("command");
  if (command == nullptr) return;
  Words others;
  for (const auto& [offset, words] : spec::simple_commands(command->text)) {
    if (is_harmless(words) || spec::find_launcher(words)) continue;
    if (std::ranges::count(others, quote(words[0])) == 0) others.push_back(quote(words[0]));
  }
  if (others.empty()) return;
  warnings.add(command->location,
               fmt::format("every rank runs the whole line, and so {}; move what must run once "
                           "before {} to `setup`, and after it to `teardown`",
                           join(others, ", "), launcher));
}

}  // namespace

void add_plain(Node& job, const Pods& pods) {
  Node section = map_at(pods.where);
  put_entry(section, pods.role, role_of(pods, 1, false));
  add_roles(job, std::move(section));
}

void add_tensorflow(Node& job, std::vector<Pods> roles, bool all_workers) {
  arrange(job, roles);
  put(job, "framework", job.location, "tensorflow");
  Node section = map_at(roles[0].where);
  for (const Pods& pods : roles) put_entry(section, pods.role, role_of(pods, 1, false));
  if (all_workers && section.find("worker") != nullptr) put(job, "success", job.location, "worker");
  add_roles(job, std::move(section));
}

Scope pytorch_variables() {
  Scope scope;
  for (const std::string& name : split("MASTER_ADDR MASTER_PORT RANK WORLD_SIZE PET_NNODES "
                                       "PET_NODE_RANK PET_MASTER_ADDR PET_MASTER_PORT",
                                       ' ')) {
    scope[name] = Phrase::variable(name);
  }
  return scope;
}

void add_pytorch(Node& job, std::vector<Pods> roles, const Node& processes, Warnings& warnings) {
  arrange(job, roles);
  // With one process in a pod, sgang starts it in the launcher's place, and pods can share a node.
  const bool per_node = std::ranges::any_of(roles, [&](const Pods& pods) {
    const auto launcher = pods.launcher();
    return processes_in(pods, processes) > 1 ||
           (launcher && launcher->runs_per_node() && !launcher->unsupported.empty());
  });
  int64_t count = 0;
  for (const Pods& pods : roles) count += pods.count;
  put(job, "framework", job.location, "pytorch");
  if (per_node) put(job, "launch", job.location, "per-node");
  Node section = map_at(roles[0].where);
  for (Pods& pods : roles) {
    warn_of_pod_names(job, roles, pods.keys, warnings);
    const int each = processes_in(pods, processes);
    const bool by_gpus = !per_node && !pods.launcher() && pods.resources.gpus.count > 1;
    const auto set = [&](const char* name, const std::string& value) {
      pods.set_variable(name, scalar(pods.where, value));
    };
    pods.default_variable("PYTHONUNBUFFERED", "1");
    if (per_node) {
      // As the operator has them: RANK counts pods, and so does WORLD_SIZE without nprocPerNode.
      set("RANK", "${SGANG_NODE_RANK}");
      set("WORLD_SIZE", std::to_string(count * spec::parse_whole(processes.text).value_or(1)));
    } else {
      // For a torchrun that a script or the image's entry point starts.
      set("PET_NNODES", "${WORLD_SIZE}");
      set("PET_NODE_RANK", "${RANK}");
      set("PET_MASTER_ADDR", "${MASTER_ADDR}");
      set("PET_MASTER_PORT", "${MASTER_PORT}");
      if (by_gpus && processes.text != "1") pods.default_variable("PET_NPROC_PER_NODE", "gpu");
    }
    // Processes that share GPUs are one replica to Slurm.
    const bool divides = pods.resources.gpus.count % each == 0;
    if (!divides) set("PET_NPROC_PER_NODE", std::to_string(each));
    put_entry(section, pods.role, role_of(pods, divides ? each : 1, per_node));
  }
  if (roles[0].role == "master" && roles.size() > 1) {
    put(job, "success", roles[0].where, "master");
    put(job, "linger", roles[0].where, "30s");
  }
  add_roles(job, std::move(section));
}

Pods merge_launcher(Pods launcher, Pods workers, bool joins, Warnings& warnings) {
  // With no workers, mpirun starts the ranks where it is.
  if (workers.count == 0) {
    launcher.role = "worker";
    return launcher;
  }
  workers.count += static_cast<int>(joins);
  if (launcher.resources != Resources{} && (!joins || launcher.resources != workers.resources)) {
    warnings.add(launcher.where,
                 joins ? "the Launcher's resources are ignored: it gets a Worker's"
                       : "the Launcher's resources are ignored: it takes no allocation");
  }
  if (workers.keys.find("command") != nullptr || workers.keys.find("args") != nullptr) {
    warnings.add(workers.command_location(),
                 "the Worker's command is ignored: each rank runs the Launcher's");
  }
  Node& own = workers.keys;
  if (const Node* const policy = own.find("restart");
      policy->text != "never" && policy->text != launcher.keys.find("restart")->text) {
    warnings.add(policy->location, "the Worker's restartPolicy is ignored: the Launcher's counts");
  }
  for (const char* key : {"command", "args", "restart"}) remove_entry(own, key);
  // The launcher's variables, which it would pass on, win. Of the rest the workers' own do.
  for (const Node& entry : launcher.keys.children) {
    const Node* const theirs = own.find(entry.key);
    if (entry.key == "env" || entry.key == "secrets") {
      for (const Node& one : entry.children) workers.set_variable(one.key, one, entry.key != "env");
    } else if (theirs == nullptr || entry.key == "workdir") {
      put_entry(own, entry.key, entry);
    } else if (entry.key == "volumes") {
      for (const Node& volume : entry.children) {
        const auto same_place = [&](const Node& other) {
          return other.find("mount")->text == volume.find("mount")->text;
        };
        if (std::ranges::none_of(theirs->children, same_place)) append(own, "volumes", volume);
      }
    } else if (theirs->find("uri")->text != entry.find("uri")->text) {
      warnings.add(entry.location,
                   "the Launcher's image is ignored: the ranks run in the Worker's");
    }
  }
  if (own.find("workdir") != nullptr && own.find("image") != nullptr) {
    remove_entry(spec::entry(own, "image", workers.where), "workdir");
  }
  return workers;
}

void add_launched(Node& job, Pods workers, int slots, std::string framework, Warnings& warnings) {
  const auto launcher = workers.launcher();
  const Location command = workers.command_location();
  if (workers.count == 0) workers.where.refuse("the job has no workers");
  if (launcher) {
    framework = launcher->framework;
    warn_of_other_commands(workers, launcher->name, warnings);
  } else {
    warnings.add(
        command,
        fmt::format("{} runs in every rank, since sgang sees no launcher to replace; if it "
                    "starts one such as mpirun, give that line as the command",
                    workers.keys.find("command") ? "the command" : "the image's entry point"));
  }
  if (launcher && launcher->per_node != 0) slots = launcher->per_node;
  const int64_t room = int64_t{workers.count} * slots;
  int64_t ranks = room;
  if (launcher && launcher->ranks != 0) {
    ranks = launcher->ranks;
  } else if (launcher && launcher->nodes != 0) {
    ranks = int64_t{launcher->nodes} * slots;
  }
  if (ranks > room) {
    if (ranks % workers.count != 0) {
      command.refuse("{} asks for {} ranks, which {} cannot share evenly", launcher->name, ranks,
                     counted(workers.count, "worker"));
    }
    slots = static_cast<int>(ranks / workers.count);
  } else if (ranks < room) {
    warnings.add(command, fmt::format("{} asks for {} of the {} slots, so only those are allocated",
                                      launcher->name, ranks, room));
  }
  unwrap_args(workers);

  // An MPI program picks its GPU by its rank on the node, so it must see all of the node's.
  const bool pinned = slots > 1 || (workers.resources.gpus.count > 0 && framework != "deepspeed");
  Node role = role_of(workers, slots, pinned);
  put(role, "replicas", workers.where, ranks);
  if (ranks < slots) {
    put(role, "per_node", workers.where, ranks);
  } else if (ranks % slots != 0) {
    remove_entry(role, "per_node");
  }
  put(job, "framework", job.location, framework);
  Node section = map_at(workers.where);
  put_entry(section, workers.role, std::move(role));
  add_roles(job, std::move(section));
}

}  // namespace sgang::import
