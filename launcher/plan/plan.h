#pragma once

// What to ask of Slurm for a job. Pure: nothing here runs a command or reads a file.

#include "launcher/job/submission.h"

namespace sgang::plan {

// ":" as a name separates the components of a heterogeneous job.
using Options = spec::SlurmOptions;

// "--name" or "--name=value" for each.
std::vector<std::string> as_arguments(const Options& options);

// A path as the value of --output, in which Slurm would otherwise see patterns.
std::string literal_output(const std::string& path);
// Adds to the nodes that the options exclude.
void exclude(Options& options, const std::vector<std::string>& nodes);

// 22.05 gives a task no GPU at all for --gpus-per-task=TYPE:N, unless the binding is spelt out.
void bind_typed_gpus(Options& options);

// The parts of the allocation. Slurm gives each nodes of its own, so roles that are alike and next
// to each other are one.
std::vector<spec::Role> components(const spec::JobSpec& job);

Options sbatch_options(const spec::JobSpec& job);
Options salloc_options(const spec::JobSpec& job);
// For an array of `count` jobs, each of which adds one replica to the running job.
Options joiner_options(const spec::JobSpec& job, int count, const std::string& partition,
                       const std::vector<std::string>& avoided);

// Runs as it is under sbatch. `sgang` is the absolute path of the command.
std::string batch_script(const spec::Submission& submission, const std::string& sgang);
std::string joiner_script(const std::string& sgang);

struct Step {
  int tasks = 1;
  std::string node;  // where a replacement goes; empty for the whole allocation
  std::string mpi;   // empty for the site's default
  // A replacement's rank, and its place among the ranks of its role that began on that node.
  int rank = 0;
  int gpu_slot = 0;
  int gpu_slots = 1;
};
// `ranks_on_node` are those that began there in the first step.
Step replacement(const spec::JobSpec& job, int rank, const std::string& node,
                 const std::vector<int>& ranks_on_node);
Options srun_options(const spec::JobSpec& job, const Step& step);

// How many ranks to start in an allocation of so many nodes and tasks, counted in its first
// component. 0 means not known.
int ranks_in(const spec::JobSpec& job, int nodes, int tasks);

// What a step or allocation has, as far as it is known.
struct Shape {
  std::optional<int> tasks;
  std::optional<int> nodes;
  std::optional<int> per_node;
  std::optional<int> cpus;
};
// These throw InputError, saying what to ask for. An allocation must have room for the job; a step
// must be its shape exactly.
void require_room(const spec::JobSpec& job, const Shape& shape);
void require_fit(const spec::JobSpec& job, const Shape& shape);

}  // namespace sgang::plan
