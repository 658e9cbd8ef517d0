#include "launcher/cli/site_survey.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/text.h"
#include "comm/fabric/choice.h"
#include "launcher/cli/site_settings.h"
#include "launcher/host/mount_namespace.h"
#include "launcher/host/tool.h"
#include "launcher/process/user_namespaces.h"
#include "launcher/slurm/client.h"
#include "launcher/slurm/config.h"

namespace sgang::cli {
namespace {

void survey_slurm(doctor::Site& found) {
  found.has_slurm = process::find_program("sbatch") || process::find_program("srun");
  if (!found.has_slurm) return;
  try {
    found.settings = slurm::settings();
    found.lists_pmix = slurm::lists_mpi("pmix");
    found.pmix_error = slurm::pmix_error();
    const std::vector<std::string> options = slurm::srun_options_with_values();
    found.plugin = std::ranges::count(options, "sgang-job") > 0;
    found.pyxis = std::ranges::count(options, "container-image") > 0;
    if (const spec::PortRange ports = site_ports(); !ports.any()) {
      found.ports = ports.text();
      found.port_count = ports.size();
    }
  } catch (const slurm::Refusal& refusal) {
    found.slurm_error = refusal.what();
  }
}

// The type of the mount that holds it: the deepest, and of those the last.
std::string file_system_of(const fs::path& directory) {
  const fs::path real = fs::canonical(directory);
  std::string type;
  size_t depth = 0;
  for (const std::string& line : split(read_file("/proc/self/mounts"), '\n')) {
    std::vector<std::string> fields = split(line, ' ');
    if (fields.size() < 3) continue;
    for (size_t at = 0; (at = fields[1].find("\\040", at)) != std::string::npos;)
      fields[1].replace(at, 4, " ");
    if (fields[1].size() < depth || !host::lies_in(real, fields[1])) continue;
    depth = fields[1].size();
    type = fields[2];
  }
  return type;
}

void survey_directory(const fs::path& directory, doctor::Site& found) {
  found.directory = directory;
  const fs::path mark = directory / (".doctor-" + random_hex(6));
  try {
    make_directories(directory);
    found.file_system = file_system_of(directory);
    replace_file(mark, "", Durability::synced);
    struct flock lock{.l_type = F_WRLCK};
    found.locks = ::fcntl(open_file(mark, O_RDWR).get(), F_OFD_SETLK, &lock) == 0;
  } catch (const std::exception& error) {
    found.directory_error = error.what();
  }
  ::unlink(mark.c_str());
}

void survey_rdma(doctor::Site& found) {
  const fabric::Machine machine = fabric::discover(fabric::sysfs());
  for (const fabric::Port* port : fabric::usable_ports(machine, "auto"))
    found.rdma_ports.push_back(port->name());
  found.verbs = ::dlopen("libibverbs.so.1", RTLD_LAZY) != nullptr;
  if (rlimit limit{}; ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
    found.memlock_kib = limit.rlim_cur >> 10;
}

}  // namespace

doctor::Site survey_site(const fs::path& directory) {
  doctor::Site found;
  for (const std::string& name : doctor::programs()) {
    if (!process::find_program(name)) found.missing_programs.push_back(name);
  }
  for (const std::string& part : doctor::parts()) {
    if (!fs::exists(process::prefix() / part)) found.missing_parts.push_back(part);
  }
  survey_slurm(found);
  survey_directory(directory, found);
  if (!host::namespaces_work()) found.namespace_advice = process::advice_on_user_namespaces();
  survey_rdma(found);
  return found;
}

}  // namespace sgang::cli
