// The commands that show all jobs at once: list, top job and top node.

#include <set>

#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/table.h"
#include "launcher/queue/lookup.h"
#include "launcher/report/figures.h"
#include "launcher/report/listing.h"
#include "launcher/report/usage.h"

namespace sgang::cli {
namespace {

report::Listing list_with_warnings() {
  queue::Observer observer;
  report::Listing listing = report::list_jobs(observer);
  for (const std::string& warning : listing.warnings) log_line("sgang: warning: " + warning);
  return listing;
}

std::vector<store::State> states_named(const std::vector<std::string>& words) {
  std::vector<std::string> names;
  for (int state = 0; state <= static_cast<int>(store::State::Cancelled); ++state) {
    names.push_back(lower(store::name_of(static_cast<store::State>(state))));
  }
  std::vector<store::State> states;
  for (const std::string& word : words) {
    const auto found = std::ranges::find(names, lower(trim(word)));
    if (found == names.end()) {
      throw InputError("--state: there is no state {}; {}", quote(word),
                       suggest(lower(word), names));
    }
    states.push_back(static_cast<store::State>(found - names.begin()));
  }
  return states;
}

std::string between(int64_t from_ms, int64_t to_ms) {
  return report::brief_duration(static_cast<double>(to_ms - from_ms) / 1000);
}

std::string out_of(const Json& counts, const char* whole) {
  return fmt::format("{}/{}", counts["allocated"].get<int>(), counts[whole].get<int>());
}

std::string listed(const Json& names, size_t most = 4) {
  std::vector<std::string> shown = names.get<std::vector<std::string>>();
  if (shown.size() > most) {
    shown[most - 1] = fmt::format("+{}", shown.size() - most + 1);
    shown.resize(most);
  }
  return shown.empty() ? "-" : join(shown, ",");
}

// For one GPU or for several.
std::string busy(const Json& gpus) {
  const Json& percent = gpus["utilization"];
  return percent.is_null() ? "-" : fmt::format("{:.0f}%", percent.get<double>());
}

std::string filled(const Json& gpus) {
  if (gpus["memory_total"].is_null()) return "-";
  return fmt::format("{} of {}", report::brief_bytes(gpus["memory_used"]),
                     report::brief_bytes(gpus["memory_total"]));
}

void print_devices(const Json& rows) {
  Table table{{"NODE", "GPU", "UUID", "USE", "MEMORY"}};
  for (const Json& row : rows) {
    for (const Json& gpu : row["gpus"]["devices"]) {
      table.push_back({gpu["node"], gpu["name"], gpu["uuid"], busy(gpu), filled(gpu)});
    }
  }
  if (table.size() == 1) return;
  fmt::print("\n");
  print_table(table);
}

// Before the last column, and only where the rows differ in them.
void show_owners(const std::vector<report::Summary>& jobs, Table& table) {
  for (const auto& [title, field] : {std::pair("PROJECT", &report::Summary::project),
                                     std::pair("CLUSTER", &report::Summary::cluster)}) {
    std::set<std::string_view> values;
    for (const report::Summary& job : jobs) values.insert(job.*field);
    values.erase("");
    if (values.size() < 2) continue;
    table[0].insert(table[0].end() - 1, title);
    for (size_t i = 0; i < jobs.size(); ++i) {
      const std::string& value = jobs[i].*field;
      table[i + 1].insert(table[i + 1].end() - 1, value.empty() ? "-" : value);
    }
  }
}

int sum_of_gpus(const Json& rows, const char* key) {
  int sum = 0;
  for (const Json& row : rows) sum += row["gpus"][key].get<int>();
  return sum;
}

}  // namespace

int list(const std::vector<std::string>& state_names, bool json) {
  const std::vector<store::State> states = states_named(state_names);
  std::vector<report::Summary> jobs = list_with_warnings().jobs;
  std::erase_if(jobs, [&](const report::Summary& job) {
    return !states.empty() && std::ranges::count(states, job.state) == 0;
  });
  if (json) {
    fmt::print("[");
    for (const char* separator = "\n"; const report::Summary& job : jobs) {
      fmt::print("{}  {}", std::exchange(separator, ",\n"), report::as_json(job));
    }
    fmt::print("{}]\n", jobs.empty() ? "" : "\n");
    return 0;
  }
  Table table{{"NAME", "STATE", "KIND", "AGE", "DURATION", "STEP", "RESTARTS", "RANKS", "GPUS",
               "SLURM", "REASON"}};
  const int64_t now = unix_ms();
  for (const report::Summary& job : jobs) {
    const std::string_view state = store::name_of(job.state);
    table.push_back(
        {job.name, std::string(state), job.kind, between(job.submitted_ms, now),
         job.started_ms == 0 ? "-"
                             : between(job.started_ms, job.ended_ms != 0 ? job.ended_ms : now),
         job.total_steps == 0 ? "-" : fmt::format("{}/{}", job.step, job.total_steps),
         std::to_string(job.restarts), std::to_string(job.ranks), std::to_string(job.gpus),
         job.slurm_job == 0 ? "-" : std::to_string(job.slurm_job),
         job.reason == lower(state) ? "" : job.reason});
  }
  show_owners(jobs, table);
  print_table(std::move(table));
  return 0;
}

int top_job(const std::string& name, bool json) {
  const Json rows = report::usage_by_job(
      name.empty()
          ? list_with_warnings().unfinished
          : queue::Observer().observe(queue::require_job(name, queue::Purpose::read).records));
  if (json) {
    fmt::print("{}\n", dump_json(rows, 2));
    return 0;
  }
  Table table{
      {"NAME", "STATE", "AGE", "CPUS", "GPUS", "GPU USE", "GPU MEMORY", "SAMPLES/S", "NODES"}};
  for (const Json& job : rows) {
    const Json& rate = job["samples_per_second"];
    table.push_back({job["name"], job["state"],
                     between(parse_utc(job["submitted"].get<std::string>()).value_or(0), unix_ms()),
                     out_of(job["cpus"], "requested"), out_of(job["gpus"], "requested"),
                     busy(job["gpus"]), filled(job["gpus"]),
                     rate.is_null() ? "-" : report::brief_rate(rate.get<double>()),
                     listed(job["nodes"])});
  }
  print_table(table);
  if (!name.empty()) print_devices(rows);
  fmt::print("\nGPUs allocated/requested: {}/{}\n", sum_of_gpus(rows, "allocated"),
             sum_of_gpus(rows, "requested"));
  return 0;
}

int top_node(const std::string& name, bool json) {
  std::vector<slurm::Node> nodes = slurm::query_nodes();
  if (!name.empty()) {
    std::vector<std::string> names;
    for (const slurm::Node& node : nodes) names.push_back(node.name);
    std::erase_if(nodes, [&](const slurm::Node& node) { return node.name != name; });
    const auto near = nearest(name, names);
    if (nodes.empty()) {
      throw InputError("there is no node named {}{}", quote(name),
                       near ? fmt::format("; did you mean \"{}\"?", *near) : "");
    }
  }
  const Json rows = report::usage_by_node(nodes, list_with_warnings().unfinished);
  if (json) {
    fmt::print("{}\n", dump_json(rows, 2));
    return 0;
  }
  Table table{{"NODE", "STATE", "PARTITIONS", "CPUS", "GPUS", "TYPE", "GPU USE", "GPU MEMORY",
               "YOUR JOBS"}};
  for (const Json& node : rows) {
    const Json& gpus = node["gpus"];
    table.push_back({node["name"], node["state"], listed(node["partitions"]),
                     out_of(node["cpus"], "total"), out_of(gpus, "total"), listed(gpus["types"]),
                     busy(gpus), filled(gpus), listed(node["jobs"])});
  }
  print_table(table);
  if (!name.empty()) print_devices(rows);
  const int allocated = sum_of_gpus(rows, "allocated");
  const int total = sum_of_gpus(rows, "total");
  fmt::print("\nGPUs allocated/total: {}/{} ({:.0f}%)\n", allocated, total,
             100.0 * allocated / std::max(total, 1));
  return 0;
}

}  // namespace sgang::cli
