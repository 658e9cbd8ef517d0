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
  standing().owes_checkpoint |= saver_.pending().has_value();
  // The next generation may go back to the newest checkpoint, which must not change under it.
  if (!replicated()) saver_.published();
  fault_point("join.asking");
  communicator_ = membership_.join(cause);
  return communicator_;
}

void Transaction::enter(comm::Communicator& communicator) {
  communicator_ = &communicator;
  fault_point("join.issued");
  went_back_ |= reconcile(communicator);
  votes_ = {};
  vote(Vote::stop) = standing().stop ? 1 : 0;
  saver_.begin_generation(*communicator_, standing().incarnation);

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

bool Transaction::time_to_save() const {
  return config_.checkpoint.every_steps == 0 &&
         Clock::now() - last_save_ >= std::chrono::seconds(config_.checkpoint.every_seconds);
}

comm::Ticket Transaction::start_voting(double loss, double correct, bool keeps_time, bool settled) {
  vote(Vote::loss) = loss;
  vote(Vote::correct) = correct;
  vote(Vote::stop) = membership_.stop_requested() ? 1 : 0;
  vote(Vote::regroup) = membership_.regroup_requested() ? 1 : 0;
  vote(Vote::save) = standing().owes_checkpoint || (keeps_time && time_to_save()) ? 1 : 0;
  vote(Vote::still_writing) = saver_.writing() ? 1 : 0;
  vote(Vote::unsettled) = settled ? 0 : 1;
  return communicator_->start({comm::Verb::allreduce, comm::Buffer::of(std::span(votes_))});
}

void Transaction::finish_voting(comm::Ticket votes) {
  communicator_->wait(votes);
  standing().owes_checkpoint = agreed(Vote::save);
}

void Transaction::advance(const checkpoint::Progress& next) {
  standing().progress = next;
  const uint64_t every = config_.checkpoint.every_steps;
  standing().owes_checkpoint |= every != 0 && next.step % every == 0;
}

void Transaction::keep_saving() {
  const bool owes = standing().owes_checkpoint;
  // Only the next step's loss shows that a checkpoint is fit to replace the others.
  if (saver_.pending() == progress().step) return;
  if (owes || !agreed(Vote::still_writing)) saver_.finish();
  if (!owes) return;
  saver_.start([this] { return contents(); }, progress());
  standing().owes_checkpoint = false;
  last_save_ = Clock::now();
}

void Transaction::save(Occasion occasion) {
  if (saver_.pending() != progress().step) {
    saver_.finish();
    if (standing().saved_step != progress().step)
      saver_.start([this] { return contents(); }, progress());
  }
  if (!saver_.finish(occasion == Occasion::pause) || !saver_.published()) {
    throw Error("cannot write the checkpoint of step {} in {}", progress().step,
                config_.checkpoint.dir);
  }
  communicator_->run({.verb = comm::Verb::barrier});
  standing().saved_step = progress().step;
  standing().owes_checkpoint = false;
}

}  // namespace sgang::engine
