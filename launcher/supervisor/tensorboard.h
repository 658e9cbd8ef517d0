#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/store/output.h"
#include "launcher/store/record.h"
#include "launcher/supervisor/inbox.h"

namespace sgang::supervisor {

// The job's TensorBoard, which runs for as long as this lives. Nothing that goes wrong with it
// touches the job. `sgang tensorboard` starts it, and leaves its address in the record.
class TensorBoard {
 public:
  // `environment` has what `setup` exported.
  TensorBoard(const spec::JobSpec& job, store::Record record, const store::Ledger& ledger,
              const process::Environment& environment, Inbox& inbox);
  TensorBoard(const TensorBoard&) = delete;
  TensorBoard& operator=(const TensorBoard&) = delete;
  ~TensorBoard();

  // If it has ended, says so in the record, in place of its address.
  void check();

 private:
  void report(const std::string& note, const std::string& error);

  store::Record record_;
  Inbox& inbox_;
  fs::path address_file_;
  store::Output output_;
  pid_t pid_ = 0;
};

}  // namespace sgang::supervisor
