#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/config/config.h"
#include "launcher/spec/units.h"

namespace sgang::spec {

// A list is executed as it is, and a string by bash.
struct Command {
  std::vector<std::string> arguments;
  std::string script;

  bool empty() const { return arguments.empty() && script.empty(); }
};

struct Gpus {
  int count = 0;
  std::string type;

  bool operator==(const Gpus&) const = default;
};

struct Role {
  std::string name = "worker";
  int min_replicas = 1;
  int max_replicas = 1;
  // Both 0 when Slurm is free to place the replicas.
  int nodes = 0;
  int per_node = 0;
  int cpus = 1;
  Gpus gpus;
  std::optional<Mebibytes> memory;  // 0 for all that a node has
  Command command;
};

struct SlurmOption {
  std::string name;
  std::optional<std::string> value;

  bool operator==(const SlurmOption&) const = default;
};

// The signals that a program may be warned with, by their names without "SIG".
const std::map<std::string, int>& warning_signals();

struct Restart {
  std::string policy = "on-failure";
  int max = 3;
  // The cap on requeues at the time limit and on request. Unset: none for a command, and no cap for
  // the engine.
  std::optional<int> requeue;
  std::string signal = "TERM";
  Seconds grace{60};
  std::vector<int> requeue_on_exit;
  Seconds silence{20};
  Seconds stall{3600};

  std::chrono::milliseconds beat_interval() const {
    return std::min<std::chrono::milliseconds>(silence, Seconds(4)) / 4;
  }
};

// A job, whatever it was read from. Paths and the values of `env` and of a command list still hold
// their variables.
struct JobSpec {
  std::string directory;  // where relative paths start
  std::string name;
  std::vector<SlurmOption> slurm;
  std::vector<Role> roles;
  std::optional<engine::TrainConfig> train;
  engine::CheckpointConfig checkpoint;
  Command command;
  std::vector<std::pair<std::string, std::optional<std::string>>> env;
  std::string workdir;
  Restart restart;

  const SlurmOption* slurm_option(std::string_view option) const {
    for (const SlurmOption& given : slurm) {
      if (given.name == option) return &given;
    }
    return nullptr;
  }

  // At most; an elastic job may run with fewer.
  int ranks() const { return sum(&Role::max_replicas); }
  int least_ranks() const { return sum(&Role::min_replicas); }
  bool elastic() const { return least_ranks() < ranks(); }

 private:
  int sum(int Role::* count) const {
    int total = 0;
    for (const Role& role : roles) total += role.*count;
    return total;
  }
};

}  // namespace sgang::spec
