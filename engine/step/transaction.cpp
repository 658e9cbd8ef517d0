#include "engine/step/transaction.h"

#include "base/fault.h"

namespace sgang::engine {

bool Transaction::join(const std::string& cause) {
  comm::Communicator* const next = leave_for_next(cause);
  if (next != nullptr) enter(*next);
  return next != nullptr;
}

comm::Communicator* Transaction::leave_for_next(const std::string& cause) {
  saver_.await_copy();
  summary().owes_checkpoint |= saver_.pending().has_value();
  // The next generation may go back to the newest checkpoint, which must not change under it.
  if (!replicated()) saver_.published();
  fault_point("join.asking");
  communicator_ = membership_.join(cause);
  return communicator_;
}

void Transaction::enter(comm::Communicator& communicator) {
  communicator_ = &communicator;
  fault_point("join.issued");
  // A rank that was rank 0 may still be publishing. The new one will remove unfinished checkpoints
  // as soon as the ranks have met.
  if (communicator.rank() != 0) saver_.published();
  summary().since_save = Clock::now() - last_save_;
  went_back_ |= reconcile(communicator);
  last_save_ = std::min(last_save_, Clock::now() - summary().since_save);
  membership_.set_step(progress().step);
  votes_ = {};
  vote(Vote::stop) = summary().stop ? 1 : 0;
  saver_.begin_generation(*communicator_, summary().incarnation);

  const int size = communicator_->size();
  const std::string transport =
      size > 1 ? communicator_->transport((communicator_->rank() + 1) % size) : "none";
  if (config_.needs_rdma && transport == "tcp") {
    throw InputError(
        "UCX has fallen back to TCP, which the job's fabric forbids; see `sgang doctor`");
  }
  membership_.report(
      protocol::Joined{communicator_->generation().number, progress().step, transport});
}

Clock::time_point Transaction::next_save_time() const {
  constexpr uint64_t century = 100ULL * 365 * 24 * 3600;  // more would overflow the clock
  if (config_.checkpoint.every_steps != 0) return Clock::time_point::max();
  return last_save_ + std::chrono::seconds(std::min(config_.checkpoint.every_seconds, century));
}

bool Transaction::saves_at(uint64_t step) const {
  const uint64_t every = config_.checkpoint.every_steps;
  return every != 0 && step % every == 0;
}

comm::Ticket Transaction::start_voting(double loss, double correct, bool keeps_time, bool settled) {
  vote(Vote::loss) = loss;
  vote(Vote::correct) = correct;
  vote(Vote::stop) = membership_.stop_requested() ? 1 : 0;
  vote(Vote::regroup) = membership_.regroup_requested() ? 1 : 0;
  const bool asked = comm::save_requested.exchange(false);
  vote(Vote::save) = asked || summary().owes_checkpoint || (keeps_time && time_to_save()) ? 1 : 0;
  vote(Vote::still_writing) = saver_.writing() ? 1 : 0;
  vote(Vote::unsettled) = settled ? 0 : 1;
  return communicator_->start({comm::Verb::allreduce, comm::Buffer::of(std::span(votes_))});
}

void Transaction::finish_voting(comm::Ticket votes) {
  communicator_->wait(votes);
  summary().owes_checkpoint = agreed(Vote::save);
}

void Transaction::advance(const checkpoint::Progress& next) {
  summary().progress = next;
  membership_.set_step(next.step);
  summary().owes_checkpoint |= saves_at(next.step);
}

bool Transaction::saving_due() const {
  // Only the next step's loss shows that a checkpoint is fit to replace the others.
  if (saver_.pending() == progress().step) return false;
  return summary().owes_checkpoint || (saver_.pending() && !agreed(Vote::still_writing));
}

void Transaction::keep_saving(bool may_start) {
  if (!saving_due()) return;
  saver_.finish();
  if (const auto failures = saver_.too_many_failures()) {
    give_up(fmt::format("{} checkpoints in a row could not be saved in {}: {}", *failures,
                        config_.checkpoint.dir, saver_.failure()));
  }
  if (!summary().owes_checkpoint || !may_start) return;
  saver_.start([this] { return contents(); }, progress(), Saver::Need::periodic);
  summary().owes_checkpoint = false;
  last_save_ = Clock::now();
}

// A restart would only take the same steps again, and lose them again.
void Transaction::give_up(const std::string& reason) {
  membership_.report(protocol::Failed{reason});
  throw Error("{}", reason);
}

void Transaction::save(Occasion occasion) {
  using Keep = Saver::Keep;
  const Keep keep = occasion == Occasion::bad_loss ? Keep::all : Keep::as_configured;
  const Keep keep_now = occasion == Occasion::pause ? Keep::previous : keep;
  // A periodic checkpoint of this step will do, unless it has failed.
  bool saved = summary().saved_step == progress().step;
  if (saver_.pending() == progress().step) {
    saver_.need_pending();
    saved = saver_.finish(keep_now);
    if (!saved) {
      // Rank 0 removes what it wrote, under the name that the next try has.
      saver_.published();
      communicator_->run({.verb = comm::Verb::barrier});
    }
  } else {
    saver_.finish(keep);
  }
  if (!saved) saver_.start([this] { return contents(); }, progress(), Saver::Need::needed);
  const bool whole = saver_.finish(keep_now);
  if (!saver_.published() || !whole) {
    const std::string reason =
        fmt::format("cannot write the checkpoint of step {} in {}: {}", progress().step,
                    config_.checkpoint.dir, saver_.failure());
    // A job that is pausing can still go on from its last checkpoint.
    if (occasion == Occasion::end) give_up(reason);
    throw Error("{}", reason);
  }
  communicator_->run({.verb = comm::Verb::barrier});
  summary().saved_step = progress().step;
  summary().owes_checkpoint = false;
}

}  // namespace sgang::engine
