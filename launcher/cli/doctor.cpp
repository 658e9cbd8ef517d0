#include "base/host.h"
#include "base/json.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/site_settings.h"
#include "launcher/cli/site_survey.h"
#include "launcher/cli/table.h"
#include "launcher/command/srun_arguments.h"
#include "launcher/doctor/findings.h"
#include "launcher/plan/inheritance.h"
#include "launcher/queue/state/attempt.h"
#include "launcher/slurm/client.h"
#include "launcher/store/home.h"
#include "launcher/store/record.h"

namespace sgang::cli {
namespace {

using doctor::Finding;

// It runs one task on each node, and reads their output itself.
void require_plain_options(const std::vector<std::string>& words) {
  size_t at = 0;
  const auto own = {"ntasks", "ntasks-per-node", "label", "output", "pty", "mpi"};
  for (const spec::SlurmOption& option : spec::read_srun_arguments(words, at)) {
    if (std::ranges::count(own, option.name) > 0)
      throw InputError("the doctor decides --{} itself; give the nodes, as in -N4", option.name);
  }
  if (at < words.size())
    throw InputError("{} is not an option of srun; give the nodes, as in -N4", quote(words[at]));
}

// Slurm would keep a request for more nodes than the partition has in its queue for ever.
void require_possible(process::Command srun) {
  srun.arguments.insert(srun.arguments.end(), {"--test-only", "true"});
  const process::Captured result = process::capture(srun);
  if (!result.exit.ok())
    throw Error("Slurm cannot give the doctor those nodes: {}", trim(result.err));
}

doctor::Cluster probe(const std::vector<std::string>& srun_options, const fs::path& directory) {
  doctor::Cluster cluster{
      .pmix = slurm::has_mpi("pmix"),
      .plugin = std::ranges::count(slurm::srun_options_with_values(), "sgang-job") > 0,
      .directory = directory};
  const fs::path program = process::require_installed(
      process::prefix() / "libexec/sgang/sgang-probe", "the doctor's probe");
  process::Command srun{{"srun", "--job-name=sgang-doctor", "--ntasks-per-node=1",
                         cluster.pmix ? "--mpi=pmix" : "--mpi=none"},
                        plan::without_plugin(process::current_environment())};
  for (const char* name : {"SGANG_RANK", "SLURM_NTASKS", "SLURM_NPROCS"})
    srun.environment.erase(name);
  if (const spec::PortRange ports = site_ports(); !ports.any())
    srun.environment.try_emplace("UCX_TCP_PORT_RANGE", ports.text());
  srun.arguments.emplace_back(slurm::current_job() ? "--overlap" : "--time=10");
  if (cluster.plugin) srun.arguments.emplace_back("--sgang-framework=mpi");
  srun.arguments.insert(srun.arguments.end(), srun_options.begin(), srun_options.end());
  slurm::allocate_on_chosen_cluster(srun);
  if (!slurm::current_job()) require_possible(srun);
  const fs::path mark = directory / (".doctor-" + random_hex(6));
  replace_file(mark, "", Durability::synced);
  srun.arguments.insert(srun.arguments.end(), {program, mark});
  srun.descriptors[STDERR_FILENO] = STDERR_FILENO;
  const process::Captured result = process::capture(srun);
  fs::remove(mark);
  for (const std::string& line : split(result.out, '\n')) {
    if (auto report = doctor::decode(line)) cluster.nodes.push_back(*std::move(report));
  }
  if (!result.exit.ok() || cluster.nodes.empty()) {
    throw Error(
        "srun {}, and says why above. If it names a node, that one is down, out of reach or lacks "
        "{}: check the others with --exclude",
        result.exit.text(), process::prefix().native());
  }
  std::ranges::sort(cluster.nodes, {}, &doctor::Report::node);
  return cluster;
}

// `subject` heads the table. Returns the exit status.
int show_findings(const std::vector<Finding>& findings, const std::vector<doctor::Report>& nodes,
                  const std::string& subject, bool json) {
  constexpr std::array levels{"ok", "note", "problem"};
  Json report{{"findings", Json::array()}, {"nodes", Json::array()}};
  Table table{{"CHECK", "RESULT", subject}};
  int status = 0;
  for (const auto& [check, level, text, fix] : findings) {
    const char* const word = levels[static_cast<size_t>(level)];
    report["findings"].push_back({{"check", check}, {"level", word}, {"text", text}, {"fix", fix}});
    table.push_back({check, word, text});
    if (!fix.empty()) table.push_back({"", "", "fix: " + fix});
    if (level == Finding::Level::problem) status = exit_failure;
  }
  for (const doctor::Report& node : nodes)
    report["nodes"].push_back(parse_json(doctor::encode(node)));
  json ? fmt::print("{}\n", dump_json(report, 2)) : print_table(table);
  return status;
}

}  // namespace

int run_doctor(const std::vector<std::string>& srun_options, const std::string& directory,
               bool json) {
  if (!directory.empty() && !fs::is_directory(directory))
    throw InputError("--directory: there is no directory {}", directory);
  require_plain_options(srun_options);
  const fs::path shared = directory.empty() ? store::home() : fs::absolute(directory);
  // A home that cannot be made is a finding.
  const auto unusable = directory.empty() ? queue::failure_of(store::secure_home) : std::nullopt;
  if (srun_options.empty() && !slurm::current_job()) {
    doctor::Site found = survey_site(shared);
    if (unusable) found.directory_error = *unusable;
    return show_findings(doctor::examine(found), {}, "seen from " + host_name(), json);
  }
  if (unusable) throw Error("{}", *unusable);
  const doctor::Cluster cluster = probe(srun_options, shared);
  return show_findings(doctor::examine(cluster), cluster.nodes,
                       counted(cluster.nodes.size(), "node"), json);
}

}  // namespace sgang::cli
