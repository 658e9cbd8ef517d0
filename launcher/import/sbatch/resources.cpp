#include "launcher/import/sbatch/resources.h"

#include <algorithm>

#include "base/memory.h"
#include "base/text.h"

namespace sgang::import::sbatch {
namespace {

using spec::GpuRequest;

constexpr int largest_count = 1'000'000;

int times(int one, int other) {
  return static_cast<int>(std::min<int64_t>(int64_t{one} * other, largest_count));
}

int rounded_up(int count, int sharers) { return (count + sharers - 1) / sharers; }

bool is_by_node(GpuRequest request) {
  return request == GpuRequest::gres || request == GpuRequest::gpus_per_node;
}

// Of a list such as "a,b[1-4,7]". 0 for a file, or one that this cannot count.
int hosts_in(std::string_view list) {
  if (list.find('/') != list.npos || !is_settled(list)) return 0;
  int total = 0;
  int product = 1;
  for (size_t at = 0; at < list.size(); ++at) {
    if (list[at] == ',') total = std::min(total + std::exchange(product, 1), largest_count);
    if (list[at] != '[') continue;
    const size_t end = list.find(']', at);
    if (end == list.npos) return 0;
    int sum = 0;
    for (const std::string& range : split(list.substr(at + 1, end - at - 1), ',')) {
      const auto first = to_number<int>(range.substr(0, range.find('-')));
      const auto last = to_number<int>(range.substr(range.find('-') + 1));
      if (!first || !last || *last < *first || *last - *first > largest_count) return 0;
      sum = std::min(sum + *last - *first + 1, largest_count);
    }
    product = times(product, sum);
    at = end;
  }
  return total + product;
}

// Slurm's own form: a whole number, of mebibytes unless a letter follows.
std::optional<uint64_t> mebibytes_in(const std::string& text) {
  const size_t end = std::min(text.find_first_not_of("0123456789"), text.size());
  const auto number = to_number<uint32_t>(text.substr(0, end));
  const std::string unit = lower(text.substr(end));
  if (!number || (!unit.empty() && !is_one_of("k kb m mb g gb t tb", unit))) return std::nullopt;
  if (unit.starts_with('k')) return divide_up(uint64_t{*number}, 1024);
  return uint64_t{*number} << (unit.starts_with('g') ? 10 : unit.starts_with('t') ? 20 : 0);
}

class CountReader {
 public:
  CountReader(Options& options, Script& script) : options_(options), script_(script) {}

  // As they are written: `tasks` is 0 unless it is given.
  Resources read() {
    found_.where = found_.gpus_where = script_.at_line(1);
    found_.nodes = nodes();
    found_.tasks = count("ntasks");
    found_.per_node = count("ntasks-per-node");
    found_.cpus = count("cpus-per-task");
    found_.cpus_per_gpu = count("cpus-per-gpu");
    gpus("gpus", GpuRequest::automatic);
    const int in_all = found_.gpus.count;
    gres();
    gpus("gpus-per-node", GpuRequest::gpus_per_node);
    const int on_a_node = is_by_node(found_.gpu_request) ? found_.gpus.count : 0;
    if (found_.nodes == 0 && on_a_node != 0) found_.nodes = in_all / on_a_node;
    const int total = in_all != 0 ? in_all : times(on_a_node, std::max(found_.nodes, 1));
    gpus("gpus-per-task", GpuRequest::gpus_per_task);
    const bool by_task = found_.gpu_request == GpuRequest::gpus_per_task;
    const int per_gpu = count("ntasks-per-gpu");
    if (found_.tasks == 0 && found_.per_node == 0) {
      found_.tasks = by_task ? in_all / found_.gpus.count : times(total, per_gpu);
    } else if (per_gpu != 0 && total == 0) {
      found_.gpus = {1};
      found_.gpu_request = GpuRequest::gpus_per_task;
    }
    const int by_tasks = found_.tasks != 0
                             ? found_.tasks
                             : times(std::max(found_.nodes, 1), std::max(found_.per_node, 1));
    if (by_task && total > times(by_tasks, found_.gpus.count)) {
      script_.warn(found_.gpus_where, "the job asks only for the GPUs that its tasks get");
    }
    if (per_gpu > 1) script_.leave_out(found_.where, "a job file's replicas cannot share a GPU");
    return found_;
  }

 private:
  void refuse(const std::string& name, const Option& option, std::string_view wanted) {
    script_.leave_out(
        option.where,
        is_settled(option.text())
            ? fmt::format("--{} must be {}, not {}", name, wanted, quote(option.text()))
            : fmt::format("only the running script knows the value of --{}", name));
  }

  int count(const std::string& name) {
    const auto option = take(options_, name);
    if (!option) return 0;
    found_.where = option->where;
    const auto number = to_number<int>(option->text());
    if (number && *number > 0 && *number <= largest_count) return *number;
    refuse(name, *option, "a count");
    return 0;
  }

  int nodes() {
    if (const auto given = options_.find("nodes"); given != options_.end()) {
      const Words ends = split(given->second.text(), '-');
      if (ends.size() == 2 && to_number<int>(ends[0]) && to_number<int>(ends[1])) {
        given->second.value = ends[0];
        if (ends[0] != ends[1]) {
          script_.leave_out(given->second.where,
                            "only a job with train or sgang.Run has a range of sizes; this one "
                            "gets the fewest nodes");
        }
      }
    }
    const int asked = count("nodes");
    const auto list = options_.find("nodelist");
    return asked == 0 && list != options_.end() ? hosts_in(list->second.text()) : asked;
  }

  void set_gpus(const spec::Gpus& gpus, GpuRequest request, const Location& where) {
    if (gpus.count == 0) return;
    const std::string type = gpus.type.empty() ? found_.gpus.type : gpus.type;
    if (is_by_node(request) && is_by_node(found_.gpu_request) && gpus.count != found_.gpus.count) {
      script_.leave_out(where, "--gres and --gpus-per-node disagree; this takes the second");
    }
    found_.gpus = {gpus.count, type};
    found_.gpu_request = request;
    found_.gpus_where = where;
  }

  void gpus(const std::string& name, GpuRequest request) {
    const auto option = take(options_, name);
    if (!option) return;
    const auto asked = spec::Gpus::parse(option->text());
    if (!asked || !is_settled(option->text())) {
      return refuse(name, *option, "a count, or one type and a count");
    }
    set_gpus(*asked, request, option->where);
  }

  // The other generic resources stay.
  void gres() {
    const auto option = take(options_, "gres");
    if (!option) return;
    Words others;
    for (const std::string& entry : split(option->text(), ',')) {
      Words parts = split(entry, ':');
      if (!is_one_of("gpu gres/gpu", parts[0])) {
        others.push_back(entry);
        continue;
      }
      const auto number = to_number<int>(parts.back());
      if (number) parts.pop_back();
      if (parts.size() > 2 || !is_settled(entry) || number.value_or(1) < 0 || number > 4096) {
        refuse("gres", *option, "such as gpu:4 or gpu:a100:4");
      } else {
        set_gpus({number.value_or(1), parts.size() == 2 ? parts[1] : ""}, GpuRequest::gres,
                 option->where);
      }
    }
    if (!others.empty()) options_["gres"] = {join(others, ","), option->where};
  }

  Options& options_;
  Script& script_;
  Resources found_;
};

// 0 unless each node has equally many.
int tasks_on_a_node(const Resources& asked) {
  if (asked.nodes != 0) return asked.tasks % asked.nodes == 0 ? asked.tasks / asked.nodes : 0;
  return asked.per_node != 0 && asked.tasks % asked.per_node == 0 ? asked.per_node : 0;
}

int gpus_of_a_task(const Resources& asked, Script& script) {
  const int count = asked.gpus.count;
  if (count == 0 || asked.gpu_request == GpuRequest::gpus_per_task) return count;
  const bool by_node = is_by_node(asked.gpu_request);
  const int sharers = by_node ? rounded_up(asked.tasks, std::max(asked.nodes, 1)) : asked.tasks;
  if (count % sharers != 0 || tasks_on_a_node(asked) == 0) {
    script.leave_out(
        asked.gpus_where,
        fmt::format("a role gives each replica the same whole number of GPUs, and {} cannot be "
                    "shared out so among {}; this asks for {} each",
                    counted(count, "GPU"), counted(sharers, "task"), rounded_up(count, sharers)));
  }
  return rounded_up(count, sharers);
}

void add_memory(Node& role, Options& options, int per_node, int cpus, int gpus, bool heterogeneous,
                Script& script) {
  bool given = false;
  for (const char* name : {"mem", "mem-per-cpu", "mem-per-gpu"}) {
    const auto option = take(options, name);
    if (!option) continue;
    const auto amount = mebibytes_in(option->text());
    const bool by_node = std::string_view(name) == "mem";
    const int parts = std::string_view(name) == "mem-per-cpu" ? cpus : gpus;
    const auto give = [&](uint64_t each) {
      put(role, "memory", option->where,
          each == 0 ? "all" : spec::format_memory(spec::Mebibytes{each}));
    };
    if (!amount) {
      script.leave_out(option->where, fmt::format("--{} must be a whole number with K, M, G or T, "
                                                  "not {}",
                                                  name, quote(option->text())));
    } else if (std::exchange(given, true)) {
      script.leave_out(option->where,
                       "sbatch takes only one of --mem, --mem-per-cpu and --mem-per-gpu");
    } else if (by_node &&
               (*amount == 0 || (per_node != 0 && (*amount % per_node == 0 || heterogeneous)))) {
      give(divide_up(*amount, std::max(per_node, 1)));
    } else if (heterogeneous && !by_node) {
      give(*amount * parts);
    } else {
      // Some sites take only one of the three, so it stays the one that was asked for.
      options[name] = {spec::format_memory(spec::Mebibytes{*amount}), option->where};
    }
  }
}

}  // namespace

spec::Environment Resources::variables() const {
  spec::Environment all;
  const auto set = [&](std::string_view names, int value) {
    for (const std::string& name : split(names, ' ')) {
      if (value != 0) all[name] = std::to_string(value);
    }
  };
  set("SLURM_NNODES SLURM_JOB_NUM_NODES", nodes);
  set("SLURM_NTASKS SLURM_NPROCS", tasks_given ? tasks : 0);
  set("SLURM_NTASKS_PER_NODE", per_node);
  set("SLURM_CPUS_PER_TASK", cpus);
  set("SLURM_CPUS_PER_GPU", cpus_per_gpu);
  set("SLURM_GPUS_ON_NODE", is_by_node(gpu_request) ? gpus.count : 0);
  if (gpus.type.empty() && gpu_request != GpuRequest::gres) {
    set(gpu_request == GpuRequest::gpus_per_node   ? "SLURM_GPUS_PER_NODE"
        : gpu_request == GpuRequest::gpus_per_task ? "SLURM_GPUS_PER_TASK"
                                                   : "SLURM_GPUS",
        gpus.count);
  }
  return all;
}

Resources read_allocation(Options& options, Script& script) {
  Resources asked = CountReader(options, script).read();
  asked.tasks_given = asked.tasks != 0 || asked.per_node != 0;
  for (const char* name :
       {"sockets-per-node", "cores-per-socket", "threads-per-core", "extra-node-info"}) {
    const auto option = options.find(name);
    if (asked.tasks_given || option == options.end() || option->second.text() == "1") continue;
    script.leave_out(
        option->second.where,
        "without --ntasks, this decides the number of tasks; give the role's replicas");
  }
  if (asked.tasks == 0) {
    asked.nodes = std::max(asked.nodes, 1);
    asked.tasks = times(asked.nodes, std::max(asked.per_node, 1));
  }
  asked.nodes = std::min(asked.nodes, asked.tasks);
  if (asked.tasks == 1) asked.nodes = 1;
  if (asked.nodes == 0 && tasks_on_a_node(asked) != 0) asked.nodes = asked.tasks / asked.per_node;
  if (asked.nodes == 0 && asked.gpus.count != 0 && asked.gpu_request != GpuRequest::gpus_per_task) {
    // With GPUs by task in their place, a task would no longer see its neighbours'.
    asked.nodes = asked.per_node != 0 ? rounded_up(asked.tasks, asked.per_node) : 1;
    script.warn(
        asked.gpus_where,
        fmt::format("the script leaves the number of nodes to Slurm; a role with these GPUs "
                    "cannot, and this one asks for {}",
                    asked.nodes));
  }
  return asked;
}

Resources read_step(const Resources& allocation, Options& options, Script& script) {
  const Resources own = CountReader(options, script).read();
  Resources step = allocation;
  if (own.nodes != 0) step.nodes = own.nodes;
  if (own.per_node != 0) step.per_node = own.per_node;
  if (own.tasks != 0) {
    step.tasks = own.tasks;
    step.nodes = own.per_node != 0 && own.nodes == 0 ? rounded_up(own.tasks, own.per_node)
                                                     : std::min(step.nodes, step.tasks);
  } else if (own.per_node != 0 ||
             (own.nodes != 0 && (!allocation.tasks_given || step.per_node != 0))) {
    step.nodes = std::max(step.nodes, 1);
    step.tasks = times(step.nodes, std::max(step.per_node, 1));
    if (allocation.tasks_given && step.tasks != allocation.tasks) {
      script.leave_out(
          own.where,
          fmt::format("Slurm's releases differ on whether this srun starts {} or the allocation's "
                      "{}; this takes the first",
                      counted(step.tasks, "task"), allocation.tasks));
    }
  }
  if (step.tasks == 1) step.nodes = 1;
  if (own.cpus != 0) step.cpus = own.cpus;
  if (own.cpus_per_gpu != 0) step.cpus_per_gpu = own.cpus_per_gpu;
  const int before = tasks_on_a_node(allocation);
  const int after = tasks_on_a_node(step);
  // Fewer tasks on a node share all that the allocation has there.
  if (own.cpus == 0 && after != 0 && before > after && step.cpus_per_gpu == 0) {
    step.cpus = times(std::max(allocation.cpus, 1), before) / after;
  }
  if (own.gpus.count != 0) {
    step.gpus = {own.gpus.count, own.gpus.type.empty() ? allocation.gpus.type : own.gpus.type};
    step.gpu_request = own.gpu_request;
    step.gpus_where = own.gpus_where;
  } else if (step.gpu_request == GpuRequest::automatic && step.nodes < allocation.nodes) {
    step.gpus.count = times(step.gpus.count, step.nodes) / allocation.nodes;
  }
  if (step.tasks != allocation.tasks || step.nodes != allocation.nodes) {
    step.where = own.where;
    if (after != 0) step.per_node = after;
  }
  if (allocation.nodes != 0 && step.nodes > allocation.nodes) {
    script.leave_out(own.where, fmt::format("this srun wants {}, and the allocation has {}",
                                            counted(step.nodes, "node"), allocation.nodes));
  } else if (step.nodes < allocation.nodes) {
    script.warn(own.where, fmt::format("the job asks only for the {} that this srun uses, of {}",
                                       counted(step.nodes, "node"), allocation.nodes));
  }
  return step;
}

Resources without_step(const Resources& allocation) {
  Resources whole = allocation;
  const int per_node = tasks_on_a_node(allocation);
  if (whole.gpus.count == 0 || per_node <= 1 || whole.gpu_request == GpuRequest::gpus_per_task ||
      whole.gpus.count % (is_by_node(whole.gpu_request) ? per_node : whole.tasks) == 0) {
    return whole;
  }
  // The tasks only stand for CPUs.
  if (whole.cpus_per_gpu == 0) whole.cpus = times(std::max(whole.cpus, 1), per_node);
  whole.tasks = whole.nodes;
  whole.per_node = 1;
  return whole;
}

Node role_for(const Resources& resources, Options& options, bool heterogeneous, Script& script) {
  const Location& where = resources.where;
  Node role = map_at(where);
  const int per_node = tasks_on_a_node(resources);
  if (per_node != 0) {
    put(role, "nodes", where, resources.tasks / per_node);
    put(role, "per_node", where, per_node);
  } else {
    put(role, "replicas", where, resources.tasks);
    if (resources.nodes != 0) options["nodes"] = {std::to_string(resources.nodes), where};
    if (resources.per_node != 0) {
      options["ntasks-per-node"] = {std::to_string(resources.per_node), where};
    }
  }
  const int gpus = gpus_of_a_task(resources, script);
  const int cpus =
      std::max(resources.cpus != 0 ? resources.cpus : times(resources.cpus_per_gpu, gpus), 1);
  if (cpus > 1 || resources.cpus != 0) put(role, "cpus", where, cpus);
  if (gpus != 0) {
    const std::string& type = resources.gpus.type;
    put(role, "gpus", resources.gpus_where,
        fmt::format("{}{}{}", type, type.empty() ? "" : ":", gpus));
  }
  add_memory(role, options, per_node, cpus, gpus, heterogeneous, script);
  return role;
}

}  // namespace sgang::import::sbatch
