#include "launcher/report/figures.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/file.h"

namespace sgang::report {

using store::State;

Resources requested(const spec::JobSpec& job) {
  Resources total;
  for (const spec::Role& role : job.roles) {
    total.cpus += role.max_replicas * role.cpus;
    total.gpus += role.max_replicas * role.gpus.count;
  }
  return total;
}

std::map<std::string, Resources> held(const spec::JobSpec& job, const store::Status& status) {
  std::map<std::string, Resources> by_node;
  // A requeued job still lists the ranks of its last allocation.
  const bool waits =
      status.state != State::Running && (status.ledger.decision || !status.slurm.waits_for.empty());
  if (waits || status.state >= State::Suspended) return by_node;
  for (const store::RankStatus& rank : status.ranks) {
    const auto role = std::ranges::find(job.roles, rank.role, &spec::Role::name);
    if (rank.node.empty() || role == job.roles.end()) continue;
    by_node[rank.node].cpus += role->task_cpus();
    by_node[rank.node].gpus += role->bundle * role->gpus.count;
  }
  return by_node;
}

std::optional<int64_t> started_ms(const store::Status& status) {
  const int64_t time = status.ledger.first_started_ms;
  return time != 0 ? std::optional(time) : std::nullopt;
}

std::optional<int64_t> ended_ms(const store::Status& status) {
  return store::has_ended(status.state) ? std::optional(status.last_change_ms()) : std::nullopt;
}

std::optional<double> seconds_left(const store::Status& status) {
  if (status.state != State::Running || status.total_steps.value_or(0) < status.step ||
      !status.total_steps || status.steps_per_second.value_or(0) <= 0) {
    return std::nullopt;
  }
  return static_cast<double>(*status.total_steps - status.step) / *status.steps_per_second;
}

std::optional<double> useful_share(const store::Status& status) {
  const store::Ledger& ledger = status.ledger;
  if (ledger.useful_steps == 0 || ledger.allocated_seconds <= 0) return std::nullopt;
  const bool in_memory = status.state == State::Running || status.state == State::Succeeded;
  const uint64_t kept = in_memory ? status.step : status.saved_step.value_or(0);
  const uint64_t lost = ledger.highest_step - std::min(kept, ledger.highest_step);
  const double part = 1 - static_cast<double>(lost) / static_cast<double>(ledger.useful_steps);
  return std::clamp(part * ledger.useful_seconds / ledger.allocated_seconds, 0.0, 1.0);
}

std::string explain_wait(const std::string& reason) {
  // The first whose key is a part of the reason.
  static const std::vector<std::pair<std::string, std::string>> meanings{
      {"JobHeldUser", "it is held; `scontrol release` lets it go"},
      {"JobHeldAdmin", "an administrator holds it"},
      {"held", "Slurm holds it after a failure to start; `scontrol release` lets it go"},
      {"DependencyNeverSatisfied", "a job that it depends on has failed, so it will never start"},
      {"Dependency", "it waits for another job"},
      {"BeginTime", "its earliest start has not come; a requeued job waits so too"},
      {"JobArrayTaskLimit", "the array has as many tasks running as it may"},
      {"PartitionDown", "its partition is down"},
      {"PartitionInactive", "its partition is inactive"},
      {"PartitionTimeLimit", "it asks for more time than its partition allows"},
      {"PartitionNodeLimit", "it asks for more or fewer nodes than its partition allows"},
      {"PartitionConfig", "it asks for more than its partition has"},
      {"ReqNodeNotAvail", "nodes that it needs are down, drained or reserved"},
      {"Nodes required", "nodes that it needs are down, drained or kept for other partitions"},
      {"NodeDown", "a node that it needs is down"},
      {"BadConstraints", "no nodes meet its constraints"},
      {"Reservation", "its reservation has not begun"},
      {"Licenses", "it waits for a license"},
      {"InvalidAccount", "its account is not valid"},
      {"InvalidQOS", "its QOS is not valid"},
      {"PerJob", "it asks for more than one job may have, so it cannot start as it is"},
      {"QOS", "a limit of its QOS has been reached"},
      {"Assoc", "a limit of your account has been reached"},
      {"Priority", "jobs of higher priority are ahead of it"},
      {"Resources", "it is next, and waits for enough nodes to be free"},
      {"None", "the scheduler has not looked at it yet"}};
  for (const auto& [key, meaning] : meanings) {
    if (reason.find(key) != std::string::npos) return meaning;
  }
  return "";
}

std::string brief_duration(double seconds) {
  const int64_t whole = std::llround(std::clamp(seconds, 0.0, 1e15));
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  if (whole < 86400) return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
  return fmt::format("{}d{:02}h", whole / 86400, whole / 3600 % 24);
}

std::string brief_bytes(uint64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.0f} MiB", mebibytes)
                          : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

std::string brief_rate(double rate) {
  return rate < 100 ? fmt::format("{:.3g}", rate) : fmt::format("{:.0f}", rate);
}

std::string printable(std::string_view text, bool styled) {
  std::string plain;
  plain.reserve(text.size());
  bool coloured = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view rest = text.substr(i);
    const auto c = static_cast<unsigned char>(rest[0]);
    if (rest.starts_with("\033[")) {
      const size_t last = rest.find_first_not_of("0123456789:;<=>? !\"#$%&'()*+,-./", 2);
      if (last == std::string::npos) break;
      if (styled && rest[last] == 'm' && rest.find_first_not_of("0123456789:;", 2) == last) {
        plain += rest.substr(0, last + 1);
        coloured = true;
      }
      i += last;
    } else if (const size_t end = rest.starts_with("\033]") ? rest.find_first_of("\a\033", 2) : 0;
               end != 0 && end != std::string::npos) {
      // A window's title, a link or the clipboard.
      i += end + (rest.substr(end).starts_with("\033\\") ? 1 : 0);
    } else if (c == 0xc2 && rest.size() > 1 && (rest[1] & 0xe0) == 0x80) {
      // U+0080 to U+009F, which are short for some of the sequences.
      plain += ' ';
      ++i;
    } else {
      plain += (c < ' ' && !(styled && c == '\t')) || c == 0x7f ? ' ' : rest[0];
    }
  }
  return coloured ? plain + "\033[0m" : plain;
}

std::string_view last_drawn(std::string_view line) {
  line = line.substr(0, line.find_last_not_of('\r') + 1);
  return line.substr(line.rfind('\r') + 1);
}

}  // namespace sgang::report
