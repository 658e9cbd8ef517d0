#include "launcher/import/kubernetes/workload.h"

#include <algorithm>
#include <set>

#include "base/memory.h"
#include "base/text.h"
#include "launcher/command/shell_commands.h"
#include "launcher/command/shell_script.h"
#include "launcher/import/kubernetes/init_containers.h"
#include "launcher/import/kubernetes/pod_names.h"
#include "launcher/job/expand.h"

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
  if (pods.fewest != 0) put(role, "replicas.min", where, int64_t{pods.fewest} * ranks);
  put(role, pods.fewest != 0 ? "replicas.max" : "replicas", where, int64_t{pods.count} * ranks);
  // Slurm can choose a size from a range of nodes, and not from one of tasks.
  if (pinned || pods.fewest != 0) put(role, "per_node", where, ranks);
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
  if (ranks > 1) share_pod_on_node(role);
  return role;
}

// What all roles agree on is written once, where --set reaches it.
void add_roles(Node& job, Node roles) {
  put(job, "roles", map_at(roles.location));
  gather_programs(roles, job);
  for (const std::string key :
       {"image", "workdir", "volumes", "secrets", "env", "command", "args", "restart"}) {
    // The programs would get the job's, and a container has only its own.
    if (job.find("node_setup") && is_one_of("workdir volumes secrets env", key)) continue;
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
      roles, [](const Pods& pods) { return is_one_of("chief master", pods.role); });
  if (chief != roles.end()) std::rotate(roles.begin(), chief, chief + 1);
}

// How many processes torchrun would start in a pod. 1 for a program that starts its own.
int processes_in(const Pods& pods, const Node& setting) {
  const auto launcher = pods.launcher();
  const int gpus = pods.resources.gpus.count;
  if (launcher && launcher->per_node != 0) return launcher->per_node;
  if (setting.kind != Node::Kind::null && !is_one_of("auto cpu gpu", lower(setting.text))) {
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

// The entry point would start the launcher in every rank, so it gets the launcher's program.
void unwrap_args(Pods& pods) {
  const auto launcher = pods.launcher();
  if (!launcher || pods.keys.find("command") != nullptr) return;
  const Location where = pods.command_location();
  if (!launcher->error.empty()) where.refuse("{}", launcher->error);
  Node args = remove_entry(pods.keys, "args");
  if (launcher->starts != spec::Launcher::Starts::program || !launcher->unsupported.empty()) {
    return put(pods.keys, "command", std::move(args));
  }
  put(pods.keys, "args", list_of(where, launcher->target));
  for (const auto& [name, value] : launcher->environment) {
    pods.set_variable(name, scalar(where, value));
  }
}

// What a Worker runs only so that the Launcher can log in to it.
bool only_waits(const Words& words) {
  if (const auto call = spec::find_shell_call(words)) {
    return std::ranges::all_of(
        spec::simple_commands(words[call->script]),
        [](const spec::SimpleCommand& one) { return only_waits(one.words); });
  }
  if (words.empty() || words[0].starts_with('-')) return true;
  const std::string_view program = spec::program_name(words[0]);
  const auto is_for_ssh = [](const std::string& word) {
    return word.starts_with("ssh") || word.starts_with("openssh") ||
           word.find("/ssh") != word.npos || word.find("/.ssh") != word.npos;
  };
  const Words rest(words.begin() + 1, words.end());
  if (is_one_of("dumb-init sudo tini", program)) return only_waits(rest);
  if (is_one_of("apk apt apt-get dnf yum", program)) {
    return std::ranges::all_of(rest, [&](const std::string& word) {
      return word.starts_with('-') || is_one_of("add install update", word) || is_for_ssh(word);
    });
  }
  if (is_one_of("cat chmod chown cp ln mkdir printf sed service touch", program)) {
    return std::ranges::any_of(rest, is_for_ssh);
  }
  return is_one_of(": date echo hostname set sleep ssh ssh-keygen sshd tail trap true wait",
                   program);
}

// The line now runs in the Worker's image, where these would find other files than it was meant to.
void require_no_files_of_launcher(const Pods& launcher, const Location& image) {
  if (!launcher.launcher()) {
    image.refuse(
        "the Launcher's command runs in the Worker's image, which may not have it; give both the "
        "same image");
  }
  const Node* const command = launcher.keys.find("command");
  for (const auto& [offset, words] : spec::simple_commands(command ? command->text : "")) {
    if (!is_one_of(". conda micromamba ml module source spack", words[0])) continue;
    image.refuse(
        "the Launcher's line runs in the Worker's image, so its {} would not see this one's files; "
        "give both the same image",
        quote(words[0]));
  }
}

void drop_workers_command(const Pods& workers, Warnings& warnings) {
  const Node* const command = workers.keys.find(workers.keys.find("command") ? "command" : "args");
  if (command == nullptr) return;
  if (command->kind != Node::Kind::list || !only_waits(words_of(*command))) {
    command->location.refuse(
        "the Worker's command would not run, since each rank runs the Launcher's; leave it out, "
        "and "
        "do what it prepares with --set node_setup=...");
  }
  warnings.add(command->location, "the Worker's command is ignored: each rank runs the Launcher's");
}

// A rank has its Worker's variables, and over them those that the Launcher's line passes on.
std::vector<Variable> launchers_variables(const Pods& launcher, const Pods& workers) {
  std::set<std::string> own;
  std::set<std::string> named;
  for (const Node& entry : workers.keys.children) {
    if (!is_one_of("env secrets", entry.key)) continue;
    for (const Node& one : entry.children) own.insert(one.key);
  }
  for (const Node& entry : launcher.keys.children) {
    if (!is_one_of("command args", entry.key)) continue;
    for (std::string& word : spec::names_within(entry.text + join(words_of(entry), " ")))
      named.insert(std::move(word));
  }
  std::vector<Variable> variables;
  for (const Node& entry : launcher.keys.children) {
    if (!is_one_of("env secrets", entry.key)) continue;
    for (const Node& one : entry.children) {
      if (own.contains(one.key) && !named.contains(one.key)) continue;
      variables.push_back({one.key, one, entry.key == "secrets"});
    }
  }
  return variables;
}

}  // namespace

void add_plain(Node& job, const Pods& pods) {
  Node section = map_at(pods.where);
  put_entry(section, pods.role, role_of(pods, 1, false));
  add_roles(job, std::move(section));
}

void add_nodes(Node& job, const Pods& pods, int replicas) {
  Node section = map_at(pods.where);
  put_entry(section, pods.role, role_of(pods, replicas, true));
  add_roles(job, std::move(section));
}

void add_tensorflow(Node& job, std::vector<Pods> roles, bool all_workers) {
  arrange(job, roles);
  replace_pod_names(job.find("name")->text, roles, "");
  put(job, "framework", job.location, "tensorflow");
  Node section = map_at(roles[0].where);
  for (const Pods& pods : roles) put_entry(section, pods.role, role_of(pods, 1, false));
  if (section.find("worker") != nullptr && !is_one_of("chief master", roles[0].role))
    put(job, "success", job.location, all_workers ? "worker" : "worker-0");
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

void add_pytorch(Node& job, std::vector<Pods> roles, const Node& processes) {
  arrange(job, roles);
  replace_pod_names(job.find("name")->text, roles, "${MASTER_ADDR}");
  // With one process in a pod, sgang starts it in the launcher's place, and pods can share a node.
  // A range of pods is one of nodes.
  const bool per_node = std::ranges::any_of(roles, [&](const Pods& pods) {
    const auto launcher = pods.launcher();
    return processes_in(pods, processes) > 1 || pods.fewest != 0 ||
           (launcher && launcher->runs_per_node() && !launcher->unsupported.empty());
  });
  int64_t count = 0;
  for (const Pods& pods : roles) count += pods.count;
  put(job, "framework", job.location, "pytorch");
  if (per_node) put(job, "launch", job.location, "per-node");
  Node section = map_at(roles[0].where);
  for (Pods& pods : roles) {
    const int each = processes_in(pods, processes);
    const bool by_gpus = !per_node && !pods.launcher() && pods.resources.gpus.count > 1;
    const auto set = [&](const char* name, const std::string& value) {
      pods.set_variable(name, scalar(pods.where, value));
    };
    // Processes that share GPUs are one replica to Slurm.
    const bool divides = pods.resources.gpus.count % each == 0;
    pods.default_variable("PYTHONUNBUFFERED", "1");
    if (per_node) {
      // As the operator has them: RANK counts pods, and so does WORLD_SIZE without nprocPerNode.
      set("RANK", "${SGANG_NODE_RANK}");
      const auto given = spec::parse_whole(processes.text).value_or(1);
      if (pods.fewest == 0) {
        set("WORLD_SIZE", std::to_string(count * given));
      } else if (given == 1 || (divides && std::cmp_equal(given, each))) {
        set("WORLD_SIZE", given == 1 ? "${SGANG_NODES}" : "${SGANG_WORLD_SIZE}");
      }
    } else if (each == 1) {
      // For a torchrun that a script or the image's entry point starts.
      set("PET_NNODES", "${WORLD_SIZE}");
      set("PET_NODE_RANK", "${RANK}");
      set("PET_MASTER_ADDR", "${MASTER_ADDR}");
      set("PET_MASTER_PORT", "${MASTER_PORT}");
      if (by_gpus && processes.text != "1") pods.default_variable("PET_NPROC_PER_NODE", "gpu");
    }
    if (!divides) set("PET_NPROC_PER_NODE", std::to_string(each));
    put_entry(section, pods.role, role_of(pods, divides ? each : 1, per_node || each > 1));
  }
  // The operator goes by the master, and by default leaves the workers running, so the job waits
  // for them too. But a role that restarts always has no end to wait for.
  const bool endless = std::ranges::any_of(roles, [](const Pods& pods) {
    const Node* const policy = pods.keys.find("restart");
    return policy != nullptr && policy->text == "always";
  });
  if (roles[0].role == "master" && roles.size() > 1 && endless) {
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
  drop_workers_command(workers, warnings);
  workers.set_variables(launchers_variables(launcher, workers));
  Node& own = workers.keys;
  if (const Node* const policy = own.find("restart");
      policy->text != "never" && policy->text != launcher.keys.find("restart")->text) {
    warnings.add(policy->location, "the Worker's restartPolicy is ignored: the Launcher's counts");
  }
  for (const char* key : {"command", "args", "restart"}) remove_entry(own, key);
  for (const Node& entry : launcher.keys.children) {
    const Node* const theirs = own.find(entry.key);
    if (is_one_of("env secrets", entry.key)) continue;
    if (theirs == nullptr || entry.key == "workdir") {
      put_entry(own, entry.key, entry);
    } else if (entry.key == "volumes") {
      std::set<std::string> taken;
      for (const Node& volume : theirs->children) taken.insert(volume.find("mount")->text);
      for (const Node& volume : entry.children) {
        if (!taken.contains(volume.find("mount")->text)) append(own, "volumes", volume);
      }
    } else if (theirs->find("uri")->text != entry.find("uri")->text) {
      require_no_files_of_launcher(launcher, entry.location);
      warnings.add(entry.location,
                   "the Launcher's image is ignored: the ranks run in the Worker's");
    }
  }
  if (own.find("workdir") != nullptr && own.find("image") != nullptr) {
    remove_entry(spec::entry(own, "image", workers.where), "workdir");
  }
  return workers;
}

void add_launched(Node& job, Pods workers, int slots, spec::Framework framework,
                  Warnings& warnings) {
  const auto launcher = workers.launcher();
  const Location command = workers.command_location();
  if (workers.count == 0) workers.where.refuse("the job has no workers");
  if (launcher) framework = launcher->framework;
  const Node* const args =
      workers.keys.find("command") == nullptr ? workers.keys.find("args") : nullptr;
  // The launcher may be in a script or the image's entry point.
  const bool unseen = !launcher || (args != nullptr && !spec::find_launcher(words_of(*args)));
  if (unseen && (workers.count > 1 || slots > 1)) put(job, "launch", command, "once");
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
  if (!unseen) unwrap_args(workers);

  // An MPI program picks its GPU by its rank on the node, so it must see all of the node's.
  const bool pinned =
      slots > 1 || (workers.resources.gpus.count > 0 && framework != spec::Framework::deepspeed);
  Node role = role_of(workers, slots, pinned);
  put(role, "replicas", workers.where, ranks);
  if (ranks < slots) {
    put(role, "per_node", workers.where, ranks);
  } else if (ranks % slots != 0) {
    remove_entry(role, "per_node");
  }
  put(job, "framework", job.location, std::string(enum_name(framework)));
  Node section = map_at(workers.where);
  put_entry(section, workers.role, std::move(role));
  add_roles(job, std::move(section));
}

}  // namespace sgang::import
