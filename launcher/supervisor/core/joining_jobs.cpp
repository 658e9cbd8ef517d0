#include "launcher/supervisor/core/joining_jobs.h"

#include "base/text.h"

namespace sgang::supervisor {
namespace {

constexpr Duration submission_interval = 2s;

}  // namespace

void JoiningJobs::seek(int missing, const std::function<std::vector<std::string>()>& avoided) {
  recount();
  if (submitting_ || counting_) return;
  if (partition_ != context_.request.partition || missing < queued_) {
    partition_ = context_.request.partition;
    if (queued_ > 0) cancel_waiting();
    next_submission_ = context_.now.time;
  }
  const int count = missing - queued_;
  const std::string& own_address = context_.state.own_address;
  if (count <= 0 || own_address.empty() || !context_.reached(next_submission_)) return;

  context_.note(fmt::format("asking Slurm for {}", sgang::counted(count, "more replica")));
  queued_ += count;
  submitting_ = true;
  unwanted_ = false;
  next_submission_ = context_.now.time + submission_interval;
  next_count_ = context_.now.time + next_pause();
  context_.act(action::SubmitJoiners{count, partition_, own_address, avoided()});
}

// Soon after a joining job has arrived, and then no more often than the site allows.
Duration JoiningJobs::next_pause() {
  const spec::JobSpec& job = context_.job;
  pause_ =
      std::min<Duration>(std::max<Duration>(2 * pause_, 2 * job.restart.silence), job.policy.poll);
  return job.policy.poll > spec::Policy{}.poll ? job.policy.poll : pause_;
}

// A joining job can be cancelled, or fail, before it has reported.
void JoiningJobs::recount() {
  if (queued_ == 0 || counting_ || submitting_ || !context_.reached(next_count_)) return;
  next_count_ = context_.now.time + next_pause();
  counting_ = true;
  context_.act(action::CountJoiners{context_.ledger().joiner_arrays});
}

void JoiningJobs::counted(const event::JoinersCounted& answer) {
  counting_ = false;
  queued_ = std::min(queued_, answer.waiting.value_or(queued_));
}

void JoiningJobs::submitted(const event::JoinersSubmitted& answer) {
  submitting_ = false;
  if (!answer.error.empty()) {
    context_.note("cannot submit joining jobs: " + answer.error);
    queued_ = 0;
    next_submission_ = context_.now.time + next_pause();
    return;
  }
  context_.ledger().joiner_arrays.push_back(answer.array);
  if (unwanted_) cancel_all();
}

void JoiningJobs::arrived() {
  queued_ = std::max(queued_ - 1, 0);
  pause_ = {};
}

void JoiningJobs::cancel_waiting() {
  queued_ = 0;
  if (const std::vector<uint64_t>& arrays = context_.ledger().joiner_arrays; !arrays.empty())
    context_.act(action::CancelJoiners{arrays, true});
}

void JoiningJobs::cancel_all() {
  queued_ = 0;
  unwanted_ = true;
  if (std::vector<uint64_t>& arrays = context_.ledger().joiner_arrays; !arrays.empty())
    context_.act(action::CancelJoiners{std::exchange(arrays, {}), false});
}

}  // namespace sgang::supervisor
