#include "base/clock.h"
#include "base/json.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/site_files.h"
#include "launcher/queue/lookup.h"

namespace sgang::cli {

int dashboard(const std::string& only, const DashboardArguments& arguments, bool json) {
  const spec::Policy& policy = site().policy;
  if (!policy.dashboard) throw InputError("this site's policy forbids the dashboard");
  const auto idle = spec::parse_duration(arguments.idle);
  if (!idle || idle->count() == 0 || *idle > 24h) {
    throw InputError("--idle takes a duration of up to a day, such as 2h, not {}",
                     quote(arguments.idle));
  }
  if (!only.empty()) queue::require_job(only, queue::Purpose::read).only_record();
  const fs::path program = process::prefix() / "libexec/sgang/sgang-dashboard";
  process::Command server{{process::require_installed(program, "the dashboard"),
                           dump_json({{"only", only},
                                      {"port", arguments.port},
                                      {"idle", idle->count()},
                                      {"poll", policy.poll.count()},
                                      {"json", json}})}};
  server.environment["SGANG_HOME"] = store::home();
  // Or each of its threads would keep as much memory as it has ever needed.
  server.environment["MALLOC_ARENA_MAX"] = "1";
  process::replace_with(server);
}

}  // namespace sgang::cli
