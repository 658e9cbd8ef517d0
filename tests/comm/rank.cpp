// comm-rank BACKEND WHAT [ALGORITHM]: one rank of a test or a benchmark, under srun or mpirun.

#include <map>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"
#include "comm/bootstrap/membership.h"
#include "comm/mpi/backend.h"
#include "comm/ucx/backend.h"
#include "comm/ucx/shared_memory.h"
#include "suite.h"
#include "timing.h"

namespace sgang::test {
namespace {

using comm::Verb;

void time_allreduce(comm::Communicator& communicator) {
  const auto allreduce = [&](float* values, size_t count) {
    communicator.run(
        {.verb = Verb::allreduce, .buffer = comm::Buffer::of(std::span(values, count))});
  };
  time_every_size(communicator.rank(), allreduce);
}

// Until a rank is killed.
void reduce_for_ever(comm::Communicator& communicator, size_t count) {
  static std::vector<float> values(count);
  for (size_t turn = 0;; ++turn) {
    const std::span part = std::span(values).first(turn % 2 == 0 ? 5 : values.size());
    communicator.run({.verb = Verb::allreduce, .buffer = comm::Buffer::of(part), .timeout = 60s});
  }
}

void report_costs(comm::Communicator& communicator) {
  communicator.run({.verb = Verb::barrier});
  Json costs{{"met_ms", unix_ms()}};
  std::vector<float> values(1 << 20);
  communicator.run({.verb = Verb::allreduce, .buffer = comm::Buffer::of(std::span(values))});
  values = {};
  int sockets = 0;
  for (const std::string& name : list_directory("/proc/self/fd")) {
    std::error_code ignored;
    sockets +=
        fs::read_symlink("/proc/self/fd/" + name, ignored).native().starts_with("socket:") ? 1 : 0;
  }
  costs["sockets"] = sockets;
  for (const std::string& line : split(read_file("/proc/self/status"), '\n')) {
    if (line.starts_with("VmHWM:")) costs["peak_kib"] = std::stoi(line.substr(6));
  }
  communicator.run({.verb = Verb::barrier});
  fmt::print("{}\n", dump_json(costs));
}

void run(comm::Communicator& communicator, const std::string& what) {
  if (what == "time") return time_allreduce(communicator);
  if (what == "costs") return report_costs(communicator);
  if (what == "for-ever") reduce_for_ever(communicator, 70'000);
  if (what == "large-for-ever") {
    // In an exchange, each part then has a fragment more than can be lent at once.
    using comm::ucx::SharedMemory;
    const size_t part = SharedMemory::loans * SharedMemory::largest_loan / sizeof(float) + 10'000;
    reduce_for_ever(communicator, part * communicator.size());
  }
  if (what == "huge") check_over_2_gib(communicator);
  if (what == "short-send") {
    static std::array<float, 4> values{};
    const bool sends = communicator.rank() == 0;
    communicator.run({.verb = sends ? Verb::send : Verb::receive,
                      .buffer = comm::Buffer::of(std::span(values).first(sends ? 3 : 4)),
                      .peer = sends ? 1 : 0});
  }
  if (what == "suite") {
    check_operations(communicator, nullptr, communicator.size() > 8 ? 40'009 : 300'007);
    check_fusion(communicator, nullptr);
  }
  const bool disagrees = what.starts_with("disagree-");
  fmt::print("{}\n",
             disagrees ? provoke_disagreement(communicator, std::stoi(what.substr(9))) : "right");
}

}  // namespace
}  // namespace sgang::test

int main(int argc, char** argv) {
  using namespace sgang;
  const std::vector<std::string> words(argv, argv + argc);
  try {
    if (words.at(1) == "mpi") {
      const auto backend = comm::make_mpi_backend();
      auto [generation, self] = comm::mpi_world();
      // A generation for each, since a disagreement ends one.
      for (const std::string& what : split(words.at(2), ',')) {
        test::run(*backend->open()->connect(generation, self), what);
        ++generation.number;
      }
      return 0;
    }
    using enum comm::Algorithm;
    const std::map<std::string, comm::Algorithm> algorithms{
        {"doubling", doubling}, {"ring", ring}, {"two-level", two_level}, {"exchange", exchange}};
    const auto membership = comm::make_membership(
        comm::make_ucx_backend({.algorithm = argc > 3 ? algorithms.at(words[3]) : by_size}),
        comm::Identity::from_environment());
    comm::Communicator& communicator = *membership->join("");
    // A fault point then goes by the rank.
    ::setenv("SGANG_MEMBER", std::to_string(communicator.rank() + 1).c_str(), 1);
    for (const std::string& what : split(words.at(2), ',')) test::run(communicator, what);
  } catch (const std::exception& error) {
    fmt::print("{}\n", error.what());
    return exit_failure;
  }
}
