#pragma once

#include <set>

#include "launcher/queue/record_access.h"
#include "launcher/slurm/submitter.h"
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
  uint64_t submit_joiners(const action::SubmitJoiners& submit, process::Environment environment);

  const spec::JobSpec& job_;
  store::Record record_;
  slurm::JobId id_;
  store::Contact contact_;
  const Hooks& hooks_;
  Inbox& inbox_;
  // The core has one move and one submission of joining jobs under way at most. These remember a
  // request that got no answer until the next.
  queue::RecordAccess mover_{record_};
  slurm::Submitter submitter_;
  std::set<uint64_t> joiner_arrays_;
};

}  // namespace sgang::supervisor
