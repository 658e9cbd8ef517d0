#include "launcher/slurm/submitter.h"

#include <thread>

#include "base/clock.h"
#include "base/text.h"

namespace sgang::slurm {

uint64_t Submitter::submit(const Batch& batch,
                           const std::function<bool(uint64_t, const JobInfo&)>& is_new) {
  constexpr int most_tries = 3;
  for (int tries = 1;; ++tries) {
    try {
      for (const JobInfo& job : unanswered_ ? query_own() : std::vector<JobInfo>{}) {
        const auto id = to_number<uint64_t>(job.id.substr(0, job.id.find_first_of("_+")));
        if (id && job.command.find(batch.script.native()) != std::string::npos &&
            is_new(*id, job)) {
          unanswered_ = false;
          return *id;
        }
      }
      unanswered_ = false;
      return slurm::submit(batch);
    } catch (const Refusal& refusal) {
      const std::string_view said = refusal.what();
      // Slurm's commands have gone on trying to connect by themselves, and have sent nothing.
      if (!is_no_answer(said) || said.find("connect failure") != std::string_view::npos) throw;
      unanswered_ = true;
      if (tries == most_tries) {
        throw Refusal("{}\nSlurm may have queued the job all the same; look in `squeue --me`",
                      said);
      }
      // For a busy controller to come to the request that it has not answered.
      std::this_thread::sleep_for(1s);
    }
  }
}

}  // namespace sgang::slurm
