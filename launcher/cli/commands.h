#pragma once

// The subcommands of `sgang`, with their arguments parsed. Each returns the exit status.

#include <optional>
#include <string>
#include <vector>

#include "launcher/jobfile/overrides.h"
#include "launcher/sandbox/sandbox.h"

namespace sgang::cli {

struct JobArguments {
  std::vector<std::string> files;
  std::vector<std::string> overrides;
  bool resume = false;
  bool fresh = false;
  bool other_command = false;  // an override stands in for the file's own, for this once
  std::vector<spec::Flag> flags;
  std::optional<yaml::Node> translated;  // a job from Arena's flags
};

// job_files.cpp
int validate(const JobArguments& arguments);
int render(const JobArguments& arguments, bool json);
int convert(const JobArguments& arguments);
int keys(bool schema);

// arena.cpp. These take all of the arguments.
bool is_arena_line(const std::vector<std::string>& arguments);
int arena(std::vector<std::string> arguments);
// Overwrites it in a word of argv, which `ps` shows to everyone for as long as --wait lasts.
void hide_password(char* word);

// templates.cpp. With no name it lists them.
int new_job(const std::string& name, const std::string& directory);

// start.cpp
int submit(const JobArguments& arguments, bool wait);
int engine(const JobArguments& arguments);
// Without a record, it makes one for the job in `foreground_job`, or else on standard input.
int batch(const std::string& record, const std::string& foreground_job);

// train.cpp. It reads its own arguments, which are ElasticDL's.
int train(const std::vector<std::string>& words);

// zoo.cpp
int zoo_init(const std::string& directory);
int zoo_build(const std::string& directory, const std::string& image);
int zoo_list(const std::string& directory, bool json);

// data.cpp
int data_list(const std::vector<std::string>& manifests, bool json);
int data_push(const std::string& name);
int stage(const std::string& record, bool out);

// run.cpp. It reads its own arguments, which are srun's.
int run(const std::vector<std::string>& words);

// tasks.cpp: what stands in a task's command line, before the user's own words.
int task(std::vector<std::string> words);
int unwrap(std::vector<std::string> words);
int intercept(std::vector<std::string> words);
int once(std::vector<std::string> words);
int node_setup(std::vector<std::string> words);
int enter(std::vector<std::string> words);
int entered(std::vector<std::string> words);

// fabric.cpp
struct FabricArguments {
  std::string sysfs;
  std::string fabric = "auto";
  int ranks = 0;  // with no GPU; 0 for one rank on each GPU
};
int show_fabric(const FabricArguments& arguments, bool json);

// doctor.cpp
int run_doctor(const std::vector<std::string>& srun_options, const std::string& directory,
               bool json);

// get.cpp
int get(const std::string& name, bool json);

// overview.cpp. An empty name means all.
int list(const std::vector<std::string>& state_names, bool json);
int top_job(const std::string& name, bool json);
int top_node(const std::string& name, bool json);

// logs.cpp
struct LogArguments {
  bool follow = false;
  bool timestamps = false;
  int64_t tail = -1;
  std::string since;
  std::string role;
  std::string rank;
  std::string search;
};
int logs(const std::string& name, const LogArguments& arguments, bool json);

// dashboard.cpp. With `only`, it shows that one job.
struct DashboardArguments {
  int port = 0;
  std::string idle = "30m";
};
int dashboard(const std::string& only, const DashboardArguments& arguments, bool json);

// attach.cpp. The second is the task of the first's step: a rank's pid, and then a command.
int attach(const std::string& name, const std::string& rank_name,
           const std::vector<std::string>& command, bool json);
int beside(std::vector<std::string> words);

// remove.cpp
struct DeleteArguments {
  bool checkpoints = false;
  bool force = false;
};
int delete_jobs(const std::vector<std::string>& names, const DeleteArguments& arguments, bool json);
struct PruneArguments {
  std::string age;
  bool dry_run = false;
  bool all = false;
};
int prune(const PruneArguments& arguments, bool json);

// adopt.cpp
int adopt(const std::string& old_folder);

// control.cpp
int cancel(const std::vector<std::string>& names, bool json);
int suspend(const std::string& name);
int resume(const std::string& name, bool new_environment);
int scale(const std::string& name, int replicas, const std::string& partition);

// checkpoints.cpp
int list_checkpoints(const std::string& directory, bool json);
int verify_checkpoints(const std::string& directory);
int export_checkpoint(const std::string& directory, const std::string& out,
                      std::optional<uint64_t> step);

// plugin.cpp: what the SPANK plugin asks.
int plugin_check(const std::string& file, bool allocates, const std::vector<std::string>& command);
int plugin_meet(const std::string& framework, int srun, const std::vector<std::string>& command);
int plugin_task(const std::string& framework, const std::vector<std::string>& command);

int main(std::vector<std::string> arguments);

}  // namespace sgang::cli
