#include "launcher/store/logs.h"

#include "base/json.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/follow.h"
#include "launcher/cli/ranks.h"
#include "launcher/cli/table.h"
#include "launcher/queue/lookup.h"

namespace sgang::cli {
namespace {

int64_t moment_of(const std::string& text) {
  if (const auto time = parse_utc(trim(text))) return *time;
  // Slurm would read 14:30 as a duration, and the user may mean a time of day.
  const bool plain = text.find_first_of(":-") == std::string::npos;
  if (const auto ago = spec::parse_duration(text); ago && plain) {
    return unix_ms() - Duration(*ago).count();
  }
  throw InputError(
      "--since takes a duration such as 10m, or a time in UTC such as \"2030-01-31 14:30\", not {}",
      quote(text));
}

std::function<bool(const std::string&)> chosen_sources(const store::Record& record,
                                                       const LogArguments& arguments) {
  if (arguments.role.empty() && arguments.rank.empty()) return {};
  const spec::JobSpec job = record.submission().job;
  if (!arguments.rank.empty()) {
    const std::string wanted =
        rank_named(job, arguments.role, arguments.rank,
                   {"sgang", "slurm", "setup", "stage-in", "teardown", "stage-out", "tensorboard"});
    return [wanted](const std::string& source) { return source == wanted; };
  }
  return [role = role_named(job, arguments.role).name](const std::string& source) {
    const size_t dash = source.rfind('-');
    return dash != std::string::npos && source.substr(0, dash) == role;
  };
}

}  // namespace

int logs(const std::string& name, const LogArguments& arguments, bool json) {
  const std::vector<store::Record> records = queue::require_job(name, queue::Purpose::read).records;
  store::LogFilter filter{.source = chosen_sources(records.front(), arguments),
                          .text = arguments.search};
  if (!arguments.since.empty()) filter.since_ms = moment_of(arguments.since);
  for (const store::Record& record : records) {
    const std::string job = record.name();
    if (records.size() > 1 && !json) fmt::print("{}:\n", job);
    store::LogReader reader(record, filter);
    // Less than none means all, as it does to kubectl and Arena.
    if (arguments.tail >= 0) reader.keep_last(static_cast<size_t>(arguments.tail));
    const auto print_new = [&] {
      reader.read([&](const store::LogLine& line) {
        if (json) {
          fmt::print("{}\n", dump_json({{"job", job},
                                        {"time", line.time},
                                        {"source", line.source},
                                        {"text", line.text}}));
        } else if (arguments.timestamps) {
          fmt::print("{} [{}] {}\n", line.time, line.source, log_text(line.text));
        } else {
          fmt::print("[{}] {}\n", line.source, log_text(line.text));
        }
      });
      std::fflush(stdout);
    };
    print_new();
    if (!arguments.follow) continue;
    watch(record, [&](const store::Status&) {
      print_new();
      return false;
    });
  }
  return 0;
}

}  // namespace sgang::cli
