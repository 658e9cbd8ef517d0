// sgang-probe MARK: one task on each node, for `sgang doctor`. MARK is a file that it has just
// made.

#include <sys/resource.h>

#include "base/text.h"
#include "comm/bootstrap/membership.h"
#include "comm/bootstrap/pmix.h"
#include "comm/fabric/choice.h"
#include "comm/ucx/backend.h"
#include "launcher/doctor/report.h"

namespace sgang::doctor {
namespace {

void look_at_node(Report& report) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_max != RLIM_INFINITY)
    report.memlock_kib = limit.rlim_max >> 10;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_MEMLOCK, &limit);

  const fabric::Machine machine = fabric::discover(fabric::sysfs());
  const std::vector<const fabric::Port*> used = fabric::usable_ports(machine, "auto");
  for (const fabric::Port* port : used) {
    report.ports_in_use.push_back(port->name());
    report.port_gbps = port->gbps;
  }
  for (const fabric::Port& port : machine.ports) {
    const bool slower =
        !used.empty() && port.link_layer == used[0]->link_layer && port.gbps < used[0]->gbps;
    if (port.state == "DOWN") {
      report.ports_down.push_back(port.name());
    } else if (!port.active || slower) {
      report.ports_amiss.push_back(
          fmt::format("{} ({}, {:g} Gb/s)", port.name(), port.state, port.gbps));
    }
  }
  report.gpus = static_cast<int>(machine.gpus.size());
  if (const fs::path version = fabric::sysfs() / "module/nvidia/version"; fs::exists(version)) {
    report.driver = trim(read_file(version));
  }
}

void try_directory(const fs::path& mark, Report& report) {
  try {
    refresh_if_missing(mark);
    if (!fs::exists(mark)) throw Error("it is not the directory that the submitting host sees");
    const fs::path own = mark.native() + "." + report.node;
    replace_file(own, report.node, Durability::synced);
    fs::remove(own);
  } catch (const std::exception& error) {
    report.directory_error = error.what();
  }
}

std::unique_ptr<comm::Backend> start_ucx() {
  try {
    return comm::make_ucx_backend({});
  } catch (const Error&) {
    // The others would wait for this node's address.
    comm::pmix_allgather("none");
    throw;
  }
}

// The least time of a few, for the bytes to go and one to come back.
double exchange(comm::Communicator& communicator, int peer, bool sends, std::span<char> bytes,
                int times) {
  double least = 1e9;
  for (int i = 0; i < times; ++i) {
    const auto began = Clock::now();
    for (const bool forth : {true, false}) {
      communicator.run({.verb = sends == forth ? comm::Verb::send : comm::Verb::receive,
                        .buffer = comm::Buffer::of(forth ? bytes : bytes.first(1)),
                        .peer = peer,
                        .timeout = 60s});
    }
    least = std::min(least, to_seconds(Clock::now() - began));
  }
  return least;
}

// To each of the next three nodes, one link at a time so that none slows another.
void measure_links(comm::Communicator& communicator, Report& report) {
  std::vector<char> bytes(size_t{8} << 20);
  const int size = communicator.size();
  // Twice round, so that a passing load is not taken for a slow node.
  for (int turn = 0; turn < 2 * size; ++turn) {
    const int from = turn % size;
    for (int distance = 1; distance < std::min(size, 4); ++distance) {
      const int to = (from + distance) % size;
      const bool sends = from == communicator.rank();
      if (sends || to == communicator.rank()) {
        const int peer = sends ? to : from;
        const double there_and_back =
            exchange(communicator, peer, sends, std::span(bytes).first(1), 20);
        const double seconds = exchange(communicator, peer, sends, bytes, 4);
        const double gbps = 8e-9 * static_cast<double>(bytes.size()) / seconds;
        if (sends && turn < size) {
          report.links.push_back({communicator.generation().members[to].name,
                                  communicator.transport(to), gbps, 0.5e6 * there_and_back});
        } else if (sends) {
          report.links[distance - 1].gbps = std::max(report.links[distance - 1].gbps, gbps);
        }
      }
      communicator.run({.verb = comm::Verb::barrier, .timeout = 5min});
    }
  }
}

}  // namespace
}  // namespace sgang::doctor

int main(int argc, char** argv) {
  using namespace sgang;
  if (argc != 2) return log_line("this program is started by `sgang doctor`"), exit_bad_input;
  doctor::Report report{.node = get_env("SLURMD_NODENAME").value_or("?"),
                        .plugin = get_env("SGANG_RANK").has_value()};
  doctor::try_directory(argv[1], report);
  try {
    doctor::look_at_node(report);
    comm::Identity self = comm::Identity::from_environment();
    self.name = report.node;
    if (self.pmix_generation != 0) {
      doctor::measure_links(*comm::make_membership(doctor::start_ucx(), self)->join(""), report);
    }
  } catch (const std::exception& error) {
    report.link_error = error.what();
  }
  fmt::print("{}\n", doctor::encode(report));
}
