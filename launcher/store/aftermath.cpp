#include "launcher/store/aftermath.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>
#include <map>

#include "base/error.h"
#include "base/text.h"

namespace sgang::store {
namespace {

// From slurmstepd's "*** JOB 12 ON n1 CANCELLED AT 2030-01-31T23:59:59 DUE TO TIME LIMIT ***".
std::string printed_state(std::string_view text) {
  const size_t start = text.rfind("*** JOB ");
  if (start == std::string_view::npos) return "";
  const std::string line = lower(text.substr(start, text.find('\n', start) - start));
  const auto has = [&](const char* words) { return line.find(words) != std::string::npos; };
  if (has("time limit")) return "TIMEOUT";
  if (has("node failure")) return "NODE_FAIL";
  if (has("preemption")) return "PREEMPTED";
  return has("cancelled") && !has("requeue") ? "CANCELLED" : "";
}

std::string ended_by_slurm(const std::string& state) {
  static const std::map<std::string, std::string> meanings{
      {"TIMEOUT", "it reached its time limit"},
      {"OUT_OF_MEMORY", "it ran out of memory"},
      {"NODE_FAIL", "a node failed"},
      {"BOOT_FAIL", "a node did not boot"},
      {"PREEMPTED", "it was preempted, and not requeued"},
      {"DEADLINE", "it could not end by its deadline"},
      {"FAILED", "its batch script failed or was killed"}};
  const auto meaning = meanings.find(state);
  return fmt::format("Slurm ended the job as {}{}", state,
                     meaning == meanings.end() ? "" : ": " + meaning->second);
}

}  // namespace

std::string slurm_parting_words(const Record& record, int64_t since_ms) {
  constexpr off_t most = 16384;
  const Fd file(::open(record.slurm_output().c_str(), O_RDONLY | O_CLOEXEC));
  struct stat about{};
  if (::fstat(file.get(), &about) != 0 || (about.st_mtime + 1) * 1000 < since_ms) return "";
  std::string text(most, '\0');
  const ssize_t got =
      ::pread(file.get(), text.data(), most, std::max<off_t>(about.st_size - most, 0));
  text.resize(static_cast<size_t>(std::max<ssize_t>(got, 0)));
  return text;
}

void settle_unsupervised(const Record& record, const Origin& origin,
                         const std::optional<LastWord>& word, Status& status) {
  std::error_code ignored;
  const bool never_started =
      status.ledger.supervisors == 0 && !fs::exists(record.slurm_output(), ignored);
  const bool requeued = status.state == State::Restarting && status.ledger.decision;
  const bool was_waiting = origin.slurm_job && (never_started || requeued);
  // Longer than it takes to stop: what is older is from an earlier allocation.
  const int64_t recently = status.heartbeat_ms - 300'000;
  std::string state = was_waiting ? "" : printed_state(slurm_parting_words(record, recently));
  if (word) {
    state = word->state;
    status.heard.ended_ms = word->end_ms;
  }

  if (state == "CANCELLED" || record.request().value_or(Request{}).cancel) {
    status.settle(State::Cancelled, "cancelled", 128 + SIGTERM);
  } else if (state == "COMPLETED") {
    status.settle(State::Succeeded, "as Slurm says: it could not write its record", 0);
  } else if (!state.empty()) {
    status.settle(State::Failed, ended_by_slurm(state), exit_failure);
  } else if (origin.sandbox != sandbox_id() && !origin.sandbox.empty()) {
    status.settle(State::Failed, "its sandbox ended before it did", exit_failure);
  } else if (was_waiting && origin.sandbox == sandbox_id()) {
    // Slurm keeps no trace at all of an array's task that was cancelled while it waited.
    status.settle(State::Cancelled,
                  origin.array_task ? "cancelled" : "it left the queue as it waited",
                  128 + SIGTERM);
  } else {
    status.settle(State::Failed, "it was killed before it could say why", exit_failure);
  }
}

}  // namespace sgang::store
