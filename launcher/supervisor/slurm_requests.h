#pragma once

#include "launcher/store/record.h"
#include "launcher/supervisor/hooks.h"
#include "launcher/supervisor/inbox.h"

namespace sgang::supervisor {

// The core's requests to slurmctld. Each is made in the background, since it may take minutes, and
// its answer is posted.
class SlurmRequests {
 public:
  SlurmRequests(const spec::JobSpec& job, store::Record record, slurm::JobId id,
                store::Contact contact, const Hooks& hooks, Inbox& inbox)
      : job_(job),
        record_(std::move(record)),
        id_(id),
        contact_(std::move(contact)),
        hooks_(hooks),
        inbox_(inbox) {}

  void make(const action::QueryJob& query);
  void make(const action::KeepNodes& keep);
  void make(const action::SubmitJoiners& submit);
  void make(const action::CountJoiners& count);
  void make(const action::CancelJoiners& cancel);
  void make(const action::Requeue& requeue);
  void make(const action::Move& move, const store::Ledger& ledger);
  void make(const action::CancelJob& cancel);

 private:
  const spec::JobSpec& job_;
  store::Record record_;
  slurm::JobId id_;
  store::Contact contact_;
  const Hooks& hooks_;
  Inbox& inbox_;
};

}  // namespace sgang::supervisor
