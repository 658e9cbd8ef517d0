#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/table.h"
#include "launcher/provenance/folder.h"
#include "launcher/queue/lookup.h"
#include "launcher/report/failure.h"
#include "launcher/report/figures.h"
#include "launcher/report/job.h"
#include "launcher/report/outputs.h"

namespace sgang::cli {
namespace {

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

std::string when(int64_t ms) {
  const double seconds = static_cast<double>(ms - unix_ms()) / 1000;
  return seconds > 0
             ? fmt::format("{} UTC, in {}", short_time(ms), report::brief_duration(seconds))
             : fmt::format("{} UTC, {} ago", short_time(ms), report::brief_duration(-seconds));
}

void add_state(Table& rows, const store::Status& status,
               const std::optional<report::Failure>& failure) {
  const store::SlurmView& slurm = status.slurm;
  rows.push_back({"State:", std::string(store::name_of(status.state))});
  if (!slurm.waits_for.empty()) {
    const std::string meaning = report::explain_wait(slurm.waits_for);
    rows.push_back({"Reason:", slurm.waits_for + (meaning.empty() ? "" : ": " + meaning)});
    rows.push_back({"May start:", slurm.expected_start_ms ? when(*slurm.expected_start_ms)
                                                          : "Slurm has no estimate"});
  } else if (!status.reason.empty()) {
    // The lines under it are the failed rank's last, which are shown below.
    const bool shown_below = failure && !failure->source.empty() && !failure->last_lines.empty();
    const char* label = "Reason:";
    for (const std::string& line :
         split(shown_below ? first_line(status.reason) : status.reason, '\n')) {
      rows.push_back({std::exchange(label, ""), line});
    }
  }
  if (failure && !failure->out_of_memory.empty()) {
    rows.push_back(
        {"Cause:", failure->out_of_memory == "gpu"
                       ? "out of memory on the GPU; use a smaller batch or model, or more GPUs"
                       : "out of memory on the node; ask for more with the role's `memory`"});
  }
  if (failure && !failure->node.empty()) {
    rows.push_back({"First to fail:", fmt::format("{} on {}", failure->source, failure->node)});
  }
  if (status.exit_code) rows.push_back({"Exit status:", std::to_string(*status.exit_code)});
}

void add_course(Table& rows, const store::Record& record, const store::Status& status) {
  std::vector<std::string> jobs;
  for (const uint64_t job : status.slurm_jobs) jobs.push_back(std::to_string(job));
  if (!jobs.empty()) rows.push_back({"Slurm jobs:", join(jobs, ", ")});
  rows.push_back({"Submitted:", when(record.submitted_ms())});
  if (const auto time = report::started_ms(status)) rows.push_back({"Started:", when(*time)});
  if (const auto time = report::ended_ms(status)) rows.push_back({"Ended:", when(*time)});
  if (status.state == store::State::Running && status.time_limit_ms) {
    rows.push_back({"Time limit:", when(*status.time_limit_ms)});
  }
  rows.push_back({"Restarts:", std::to_string(status.restarts)});
  if (status.rescues > 0) rows.push_back({"Rescues:", std::to_string(status.rescues)});
  if (status.replacements > 0) {
    rows.push_back({"Replacements:", std::to_string(status.replacements)});
  }
}

void add_progress(Table& rows, const store::Status& status) {
  const auto add = [&](const char* label, const auto& value, const auto& format) {
    if (value) rows.push_back({label, fmt::format(fmt::runtime(format), *value)});
  };
  if (status.step > 0) {
    const uint64_t total = status.total_steps.value_or(0);
    rows.push_back({"Step:", total == 0 ? std::to_string(status.step)
                                        : fmt::format("{} of {}", status.step, total)});
  }
  if (status.samples_per_second) {
    rows.push_back({"Throughput:", report::brief_rate(*status.samples_per_second) + " samples/s"});
  } else if (status.steps_per_second) {
    rows.push_back({"Throughput:", report::brief_rate(*status.steps_per_second) + " steps/s"});
  }
  if (const auto seconds = report::seconds_left(status)) {
    rows.push_back({"Time left:", "about " + report::brief_duration(*seconds)});
  }
  if (const auto share = report::useful_share(status)) {
    rows.push_back(
        {"Useful steps:", fmt::format("{:.0f}% of {} on its nodes", 100 * *share,
                                      report::brief_duration(status.ledger.allocated_seconds))});
  }
  add("Resumed from:", status.resumed_from, "step {}");
  add("Last checkpoint:", status.saved_step, "step {}");
  add("Loss:", status.loss, "{:.4f}");
  if (status.accuracy)
    rows.push_back({"Accuracy:", fmt::format("{:.2f}%", 100 * *status.accuracy)});
}

void add_places(Table& rows, const queue::Observed& job) {
  const auto& [record, status] = job;
  const std::string checkpoints = report::checkpoints_of(record, status);
  // A program's own checkpoints are known only by their files.
  if (!checkpoints.empty() && (status.saved_step || !provenance::is_empty(checkpoints))) {
    rows.push_back({"Checkpoints:", checkpoints});
  }
  if (const std::string code = record.submission().job.snapshot; !code.empty()) {
    rows.push_back({"Code:", code});
  }
  if (const Json unsent = report::unsent_data_of(job); !unsent.is_null()) {
    const char* label = "Not copied back:";
    for (const Json& directory : unsent["directories"]) {
      rows.push_back({std::exchange(label, ""), directory});
    }
    rows.push_back({"", fmt::format("`{}` sends it", unsent["command"].get<std::string>())});
  }
  rows.push_back({"Record:", record.path()});
}

void add_tensorboard(Table& rows, const Json& board) {
  if (board.is_null()) return;
  if (board["url"].is_null()) {
    rows.push_back({"TensorBoard:", board["error"].is_null() ? "starting" : board["error"]});
    return;
  }
  rows.push_back({"TensorBoard:", board["url"]});
  rows.push_back({"", "from another machine: " + board["ssh"].get<std::string>()});
  rows.push_back({"", "and then: " + board["local_url"].get<std::string>()});
}

void print_details(const store::Status& status) {
  Table ranks{{"RANK", "NODE", "PID", "STATE"}};
  for (const store::RankStatus& rank : status.ranks) {
    ranks.push_back(
        {fmt::format("{}-{}", rank.role, rank.index), rank.node.empty() ? "-" : rank.node,
         rank.pid ? std::to_string(*rank.pid) : "-", std::string(store::name_of(rank.state))});
  }
  Table setbacks{{"TIME (UTC)", "STEP", "KIND", "CAUSE"}};
  for (const store::Setback& setback : status.setbacks) {
    setbacks.push_back({short_time(setback.time_ms),
                        status.total_steps ? std::to_string(setback.step) : "-",
                        std::string(enum_name(setback.kind)), first_line(setback.cause)});
  }
  Table events{{"TIME (UTC)", "EVENT"}};
  for (const store::Event& event : status.events) {
    events.push_back({short_time(event.time_ms), first_line(event.text)});
  }
  for (const Table& table : {ranks, setbacks, events}) {
    if (table.size() == 1) continue;
    fmt::print("\n");
    print_table(table);
  }
}

void print_job(const queue::Observed& job) {
  const auto& [record, status] = job;
  const auto failure = report::failure_of(job);
  Table rows{{"Name:", record.name()}, {"Project:", record.owner().text()}};
  add_state(rows, status, failure);
  add_course(rows, record, status);
  add_progress(rows, status);
  add_tensorboard(rows, report::tensorboard_of(job));
  add_places(rows, job);
  print_table(rows);
  print_details(status);
  if (!failure || failure->last_lines.empty()) return;
  fmt::print("\nLast lines{}:\n", failure->source.empty() ? "" : " of " + failure->source);
  for (const std::string& line : failure->last_lines) fmt::print("  {}\n", line);
}

void print_array(const std::string& name, const std::vector<store::Record>& records, bool json) {
  Json tasks = Json::array();
  Table table{{"TASK", "STATE", "RESTARTS", "REASON"}};
  std::vector<store::State> states;
  for (const queue::Observed& task : queue::Observer().observe(records)) {
    const store::Status& status = task.status;
    states.push_back(status.state);
    if (json) tasks.push_back(report::describe(task));
    table.push_back({task.record.name(), std::string(store::name_of(status.state)),
                     std::to_string(status.restarts), first_line(status.reason)});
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
  const queue::Job named = queue::require_job(name, queue::Purpose::read);
  if (named.is_array) {
    print_array(named.name, named.records, json);
    return 0;
  }
  const queue::Observed job = queue::Observer().observe(named.records).front();
  if (json) {
    fmt::print("{}\n", dump_json(report::describe(job), 2));
  } else {
    print_job(job);
  }
  return 0;
}

}  // namespace sgang::cli
