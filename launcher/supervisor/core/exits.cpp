#include "launcher/supervisor/core/exits.h"

#include <algorithm>
#include <array>
#include <csignal>

#include "launcher/process/exit.h"

namespace sgang::supervisor {
namespace {

// What each library says when a peer has gone.
constexpr auto words_for_a_lost_peer = std::to_array<std::string_view>({
    "Connection closed by peer",   // gloo
    "Connection reset by peer",    // gloo, MPI, gRPC
    "Broken pipe",                 // gloo, PyTorch's store
    "remote process exited",       // NCCL
    "ncclRemoteError",             //
    "DistNetworkError",            // PyTorch's store
    "Horovod has been shut down",  //
    "UnavailableError",            // TensorFlow
    "JAX distributed service detected fatal errors",
    ".Broken: ",             // sgang.Run
    "MPI failed: ",          // collectives: mpi
    "HorovodInternalError",  // Horovod, and sgang.torch
});

bool tells_of_a_lost_peer(const std::string& line) {
  return std::ranges::any_of(words_for_a_lost_peer, [&](std::string_view words) {
    return line.find(words) != std::string::npos;
  });
}

std::string describe(const Slot& slot, const std::string& what) {
  return fmt::format("{}{}{} {}", slot.name, slot.node().empty() ? "" : " on ", slot.node(), what);
}

}  // namespace

Failure program_failure(const Slot& slot, const protocol::Exited& exit, bool engine) {
  const process::Exit how{exit.code, exit.signal};
  Failure failure{.rank = slot.rank,
                  .what = how.text(),
                  .code = how.status(),
                  .fatal = slot.fatal,
                  .of_program = true};
  if (how.ok()) {
    failure.what = "ended in the middle of training";
    failure.code = exit_failure;
  }
  if (exit.frozen) failure.what = "was frozen, and has been evicted";
  if (exit.out_of_memory) failure.what = "ran out of memory, and " + failure.what;
  failure.reason = describe(slot, failure.what);
  failure.doubtful =
      (exit.signal == SIGKILL || exit.signal == SIGTERM) && !exit.frozen && !exit.out_of_memory;
  // What a program last printed says nothing about why someone killed it.
  if (exit.signal == SIGKILL) return failure;

  for (const std::string& line : exit.last_lines) failure.reason += "\n  " + line;
  // The engine cannot report what is wrong before it has a line to its agent.
  if (engine && exit.code == exit_bad_input && failure.fatal.empty() && !exit.last_lines.empty())
    failure.fatal = exit.last_lines.back();
  failure.consequence =
      failure.fatal.empty() && std::ranges::any_of(exit.last_lines, tells_of_a_lost_peer);
  return failure;
}

Failure agent_failure(const Slot& slot, const std::string& what, bool lost_node) {
  return {.rank = slot.rank,
          .what = what,
          .reason = describe(slot, what),
          .lost_node = lost_node,
          .doubtful = true};
}

void FirstFailure::add(Failure failure, Time now) {
  if (all_.empty()) first_ = now;
  const auto weight = [](const Failure& one) {
    return !one.fatal.empty() ? 3 : one.lost_node ? 2 : one.consequence ? 0 : 1;
  };
  if (!all_.empty() && weight(failure) > weight(blamed())) blamed_ = all_.size();
  all_.push_back(std::move(failure));
}

}  // namespace sgang::supervisor
