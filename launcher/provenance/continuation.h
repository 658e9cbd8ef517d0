#pragma once

// Decides whether a submission may go on from what its checkpoint directory holds, and records
// that it has.

#include <functional>

#include "launcher/job/submission.h"
#include "launcher/provenance/history.h"

namespace sgang::provenance {

class Continuation {
 public:
  // `directory` is where the job's checkpoints are on this host. `request` reads the code, and is
  // called only where that is needed.
  Continuation(const spec::Submission& submission, store::Owner owner, const fs::path& directory,
               std::function<Request()> request);

  // Throws InputError, with the differences, if it may not. Returns whether it has a checkpoint
  // to go on from.
  bool check();
  // Whether begin() has run for this submission. Unlike its record, this is kept with the
  // checkpoints, so it holds even if the home was full.
  bool has_begun() const;
  // For --fresh. Returns where the old checkpoints are now, if there were any.
  std::optional<fs::path> move_aside();
  // Checks, and enters the submission in the history. `again` says that it has run before, so that
  // its --resume is spent. Returns lines for its log.
  std::vector<std::string> begin(bool again);
  // Its ranks have ended, for good or until it is resumed. Throws InputError if they claim to have
  // `succeeded` with the checkpoint of another request. `loaded` says that the program was the
  // engine or made an sgang.Run, and so has taken up the checkpoint.
  void end(bool succeeded, bool loaded);

 private:
  struct Start {
    std::vector<std::string> notes;  // for the log
    bool finished = false;           // the work in the directory is complete already
  };

  const Request& request();
  History known_history(const Contents& contents, bool again);
  void note_stages(const History& history);
  bool is_ours(const Entry& entry) const;
  // Whether the entry ran this job's program, and not one, such as an evaluation, that only shares
  // the directory.
  bool does_the_same(const Entry& entry);
  // Whether this job would continue the entry's work: as the same program, or as another that
  // trains.
  bool continues(const Entry& entry);
  // Whether this job was the first to write there, with any of its commands.
  bool began(const History& makers);
  // The latest whose work this submission would continue.
  const Entry* predecessor(const History& makers);
  std::vector<std::string> differences(const Entry& entry);
  void require_own(const History& makers);
  void require_none_inside() const;
  [[noreturn]] void refuse(const History& makers, const Entry& entry,
                           const std::vector<std::string>& lines);

  std::vector<std::string> note_changed_code(const Entry& entry);
  // For a submission that is the last in the history already, as after a requeue.
  std::vector<std::string> reopen(History history);
  // Compares this submission with the one that it continues. Throws InputError if it may not.
  Start start_after(const History& makers, bool again);
  // Adds the training jobs that are running and have saved nothing yet, as when an evaluation
  // starts beside one.
  void keep_unsaved_training(History all, const Contents& contents, History& makers);
  Entry new_entry(const Contents& contents);

  const spec::Submission& submission_;
  const spec::JobSpec& job_;
  store::Owner owner_;
  Folder folder_;
  std::function<Request()> make_request_;
  std::optional<Request> request_;
  // The programs that one batch script runs with this one, as pretraining before fine-tuning.
  std::set<std::string> stages_;
};

}  // namespace sgang::provenance
