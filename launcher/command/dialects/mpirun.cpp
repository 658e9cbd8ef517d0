#include <algorithm>

#include "base/text.h"
#include "launcher/command/dialects/dialects.h"
#include "launcher/command/dialects/hosts.h"

namespace sgang::spec {
namespace {

// Open MPI's, and those of MPICH's and Intel's mpiexec.
constexpr OptionSyntax mpirun_syntax{
    .style = OptionSyntax::Style::mpi,
    .flags =
        "help|h|version|V|info allow-run-as-root oversubscribe nooversubscribe tag-output "
        "use-hwthread-cpus report-bindings display-map display-allocation quiet|q verbose|v "
        "genvall envall pernode",
    .values =
        "np|n|c npernode|N|ppn|perhost host|H|hosts hostfile|machinefile|f map-by rank-by bind-to "
        "x wdir|wd path prefix rankfile|rf output-filename npersocket cpus-per-proc|cpus-per-rank "
        "cpu-set|cpu-list app|configfile tune|am timeout stdin launcher|bootstrap launcher-exec "
        "iface genvlist|envlist default-hostfile output display "
        "outfile-pattern|errfile-pattern|prepend-pattern|report-uri|report-pid|xml-file|tmpdir",
    .pairs = "mca|gmca|omca env|genv prtemca pmixmca"};

void read_mpi_variables(LauncherReader& reader) {
  Launcher& launcher = reader.launcher;
  for (const LauncherOption& option : launcher.options) {
    const std::string first = option.value();
    if (const size_t equals = first.find('='); option.name == "x" && equals != first.npos) {
      // Without a value it only forwards a variable, as Slurm has.
      launcher.environment[first.substr(0, equals)] = first.substr(equals + 1);
    } else if (is_one_of("mca env", option.name) && option.values.size() == 2) {
      launcher.environment[(option.name == "mca" ? "OMPI_MCA_" : "") + first] = option.values[1];
      // These place the ranks, or set their variables.
      if (is_one_of("rmaps_* mca_base_env_list", first) && first != "rmaps_base_oversubscribe" &&
          launcher.unsupported.empty()) {
        launcher.unsupported = option.typed + " " + first;
      }
    }
  }
}

// sgang numbers the ranks node by node. Returns whether they are dealt out in turn instead.
bool read_mpi_mapping(LauncherReader& reader) {
  std::vector<std::string> parts = split(lower(reader.value("map-by").value_or("slot")), ':');
  std::erase(parts, "oversubscribe");
  parts.resize(std::max<size_t>(parts.size(), 1));
  if (parts.size() >= 3 && parts[0] == "ppr" && parts[2] == "node") {
    reader.launcher.per_node = reader.number_in("map-by", parts[1]).value_or(0);
    if (parts.size() > 3) reader.leave_to_launcher("map-by");
  } else if (parts.size() > 1 ||
             !(parts[0].empty() || is_one_of("slot core hwthread socket numa package", parts[0]))) {
    reader.leave_to_launcher("map-by");
  }
  if (!is_one_of("slot core hwthread", lower(reader.value("rank-by").value_or("slot"))))
    reader.leave_to_launcher("rank-by");
  return parts[0] == "node";
}

// Each program between ":" has its own count.
int ranks_of_all_programs(LauncherReader& reader) {
  int64_t total = 0;
  int last = 0;
  for (const LauncherOption& option : reader.launcher.options) {
    if (option.name == "np") last = reader.number_in("np", option.value(), 0).value_or(0);
    if (option.name == ":") total += std::exchange(last, 0);
  }
  return static_cast<int>(std::min<int64_t>(total + last, LauncherReader::most));
}

}  // namespace

void read_mpirun(LauncherReader& reader) {
  Launcher& launcher = reader.launcher;
  launcher.starts = Launcher::Starts::program;
  reader.read_options(mpirun_syntax);
  read_mpi_variables(reader);
  reader.leave_to_launcher(
      "wdir path prefix rankfile output-filename npersocket cpus-per-proc cpu-set app tune timeout "
      "stdin launcher launcher-exec iface genvlist default-hostfile output display prtemca "
      "pmixmca outfile-pattern");
  launcher.ranks = ranks_of_all_programs(reader);
  launcher.per_node = reader.has("pernode") ? 1 : reader.number("npernode").value_or(0);
  const bool in_turn = read_mpi_mapping(reader);

  std::vector<LauncherHost> hosts =
      reader.has("host") ? hosts_in_list(reader, "host") : hosts_in_file(reader, "hostfile");
  if (in_turn && launcher.ranks != 0) {
    for (LauncherHost& host : hosts) host.ranks = 1;
  }
  if (!launcher.counts_by_variable) fill_hosts(launcher, hosts);
}

}  // namespace sgang::spec
