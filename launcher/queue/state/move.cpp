#include "launcher/queue/state/move.h"

#include <algorithm>

#include "launcher/queue/state/attempt.h"

namespace sgang::queue {
namespace {

// Twice Slurm's default SlurmdTimeout, after which it knows of a dead node itself.
constexpr int64_t avoided_for_ms = 600'000;

slurm::JobId submit_avoiding(JobAccess& job, const std::map<std::string, int64_t>& lost_nodes) {
  const int64_t now_ms = job.now_ms();
  Avoid avoid;
  for (const auto& [node, lost_ms] : lost_nodes) {
    if (now_ms - lost_ms < avoided_for_ms) avoid.nodes.push_back(node);
  }
  std::vector<std::string>& newest_first = avoid.nodes;
  std::ranges::sort(newest_first, {},
                    [&](const std::string& node) { return std::pair(-lost_nodes.at(node), node); });
  while (!newest_first.empty()) {
    if (const auto id = job.submit(avoid)) return *id;
    if (newest_first.size() == 1) avoid.death_ms = lost_nodes.at(newest_first.front());
    // A quarter at a time, so that a long list takes few requests.
    newest_first.resize(newest_first.size() - std::max<size_t>(newest_first.size() / 4, 1));
  }
  return job.submit(avoid).value();
}

}  // namespace

slurm::JobId submit_batch_job(JobAccess& job, const store::Ledger& ledger) {
  const slurm::JobId id = submit_avoiding(job, ledger.lost_nodes);
  try {
    job.set_batch_job(id);
  } catch (const Error&) {
    // No command could find it.
    failure_of([&] { job.cancel(id); });
    throw;
  }
  // `cancel` writes its request and then reads the batch job, so it or this sees the other's write.
  // If this fails, the new supervisor reads the request.
  failure_of([&] {
    if (job.request().cancel) job.cancel(id);
  });
  return id;
}

slurm::JobId replace_batch_job(JobAccess& job, slurm::JobId old, const store::Ledger& ledger) {
  try {
    return submit_batch_job(job, ledger);
  } catch (const Error& error) {
    if (!slurm::is_submit_limit(error.what())) throw;
  }
  // Slurm stops counting a job when it is cancelled, before its processes have gone.
  job.cancel(old);
  return submit_batch_job(job, ledger);
}

std::optional<slurm::JobId> move_job(JobAccess& job, slurm::JobId old, const store::Ledger& ledger,
                                     bool again) {
  if (!job.claim(old) && !(again && job.batch_job() == old)) return std::nullopt;
  try {
    return replace_batch_job(job, old, ledger);
  } catch (const Error&) {
    failure_of([&] { job.unclaim(old); });
    throw;
  }
}

bool is_own_batch_job(JobAccess& job, slurm::JobId id) {
  // Longer than an NFS client goes on showing a file that has been replaced.
  constexpr int64_t patience_ms = 90'000;
  const int64_t start_ms = job.now_ms();
  for (int64_t waited_ms = 0; waited_ms < patience_ms; waited_ms = job.now_ms() - start_ms) {
    // There is none in the foreground, nor until the first sbatch has answered.
    if (job.batch_job().value_or(id) == id) return true;
    job.pause(std::chrono::milliseconds(std::clamp<int64_t>(waited_ms / 2, 20, 5000)));
  }
  return false;
}

}  // namespace sgang::queue
