#include "base/clock.h"
#include "base/json.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/follow.h"
#include "launcher/cli/table.h"
#include "launcher/store/array.h"
#include "launcher/store/queue.h"

namespace sgang::cli {
namespace {

Json to_json(const store::Record& record, const store::Status& status) {
  Json ranks = Json::array();
  for (const store::RankStatus& rank : status.ranks) {
    ranks.push_back({{"role", rank.role},
                     {"index", rank.index},
                     {"node", rank.node.empty() ? Json() : Json(rank.node)},
                     {"pid", rank.pid},
                     {"state", store::name_of(rank.state)},
                     {"transport", rank.transport}});
  }
  Json events = Json::array();
  for (const store::Event& event : status.events) {
    events.push_back({{"time", format_utc(event.time_ms)}, {"text", event.text}});
  }
  return {{"name", record.name()},
          {"state", store::name_of(status.state)},
          {"reason", status.reason},
          {"exit_code", status.exit_code},
          {"slurm_jobs", status.slurm_jobs},
          {"restarts", status.restarts},
          {"replacements", status.replacements},
          {"step", status.step},
          {"total_steps", status.total_steps},
          {"resumed_from", status.resumed_from},
          {"saved_step", status.saved_step},
          {"metrics",
           {{"loss", status.loss},
            {"accuracy", status.accuracy},
            {"samples_per_second", status.samples_per_second},
            {"lr", status.lr},
            {"loss_scale", status.loss_scale},
            {"skipped_steps", status.skipped_steps},
            {"memory", status.memory},
            {"gpu_memory", status.gpu_memory}}},
          {"ranks", ranks},
          {"events", events},
          {"record", record.path().native()}};
}

void print_summary(const store::Record& record, const store::Status& status) {
  Table summary{{"Name:", record.name()}, {"State:", std::string(store::name_of(status.state))}};
  const auto add = [&](const char* label, const auto& value, const auto& format) {
    if (value) summary.push_back({label, fmt::format(fmt::runtime(format), *value)});
  };
  if (!status.reason.empty()) summary.push_back({"Reason:", status.reason});
  add("Exit status:", status.exit_code, "{}");
  std::vector<std::string> jobs;
  for (const uint64_t job : status.slurm_jobs) jobs.push_back(std::to_string(job));
  if (!jobs.empty()) summary.push_back({"Slurm jobs:", join(jobs, ", ")});
  summary.push_back({"Restarts:", std::to_string(status.restarts)});
  if (status.replacements > 0)
    summary.push_back({"Replacements:", std::to_string(status.replacements)});
  if (status.step > 0) {
    summary.push_back(
        {"Step:", fmt::format("{} of {}", status.step, status.total_steps.value_or(status.step))});
  }
  add("Resumed from:", status.resumed_from, "step {}");
  add("Last checkpoint:", status.saved_step, "step {}");
  add("Loss:", status.loss, "{:.4f}");
  if (status.accuracy)
    summary.push_back({"Accuracy:", fmt::format("{:.2f}%", 100 * *status.accuracy)});
  summary.push_back({"Record:", record.path()});
  print_table(summary);
}

void print_array(const std::string& name, const std::vector<store::Record>& records, bool json) {
  Json tasks = Json::array();
  Table table{{"TASK", "STATE", "RESTARTS", "REASON"}};
  // One request answers for every task that waits its turn.
  const std::vector<store::Status> statuses = store::observe_array(records);
  std::vector<store::State> states;
  for (size_t i = 0; i < records.size(); ++i) {
    const store::Status& status = statuses[i];
    states.push_back(status.state);
    tasks.push_back(to_json(records[i], status));
    table.push_back({records[i].name(), std::string(store::name_of(status.state)),
                     std::to_string(status.restarts), split(status.reason, '\n').front()});
  }
  if (!json) return print_table(table);
  using enum store::State;
  const auto order = {Running, Restarting, Pending, Suspended, Failed, Cancelled, Succeeded};
  const store::State state = *std::ranges::find_first_of(order, states);
  fmt::print("{}\n",
             dump_json({{"name", name}, {"state", store::name_of(state)}, {"tasks", tasks}}, 2));
}

}  // namespace

int get(const std::string& name, bool json) {
  if (const auto tasks = store::latest_array(name); !tasks.empty()) {
    print_array(name, tasks, json);
    return 0;
  }
  const store::Record record = store::Record::require(name);
  const store::Status status = store::observe(record);
  if (json) {
    fmt::print("{}\n", dump_json(to_json(record, status), 2));
    return 0;
  }
  print_summary(record, status);

  Table ranks{{"RANK", "NODE", "PID", "STATE"}};
  for (const store::RankStatus& rank : status.ranks) {
    ranks.push_back(
        {fmt::format("{}-{}", rank.role, rank.index), rank.node.empty() ? "-" : rank.node,
         rank.pid ? std::to_string(*rank.pid) : "-", std::string(store::name_of(rank.state))});
  }
  Table events{{"TIME (UTC)", "EVENT"}};
  for (const store::Event& event : status.events) {
    events.push_back({short_time(event.time_ms), split(event.text, '\n').front()});
  }
  for (const Table& table : {ranks, events}) {
    if (table.size() == 1) continue;
    fmt::print("\n");
    print_table(table);
  }
  return 0;
}

int logs(const std::string& name, bool following) {
  std::vector<store::Record> records = store::latest_array(name);
  if (records.empty()) records = {store::Record::require(name)};
  for (const store::Record& record : records) {
    if (records.size() > 1) fmt::print("{}:\n", record.name());
    if (following) {
      follow(record);
    } else {
      print_log(record);
    }
  }
  return 0;
}

}  // namespace sgang::cli
