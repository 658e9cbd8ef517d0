#pragma once

#include "launcher/queue/state/job_access.h"
#include "launcher/slurm/submitter.h"
#include "launcher/store/record.h"

namespace sgang::queue {

// A job's record on disk, and Slurm's commands.
class RecordAccess final : public JobAccess {
 public:
  explicit RecordAccess(store::Record record) : record_(std::move(record)) {}

  store::Status status() override { return record_.status(); }
  void save(const store::Status& status) override { record_.save(status); }
  store::Request request() override;
  void save(const store::Request& request) override { record_.save(request); }
  void log(uint64_t number, const std::string& line) override;
  bool supervised(const store::Status& status) override { return record_.supervised(status); }

  std::optional<slurm::JobId> batch_job() override;
  void set_batch_job(slurm::JobId job) override;
  bool claim(slurm::JobId job) override;
  void unclaim(slurm::JobId job) override;
  bool claimed(slurm::JobId job) override;

  std::optional<slurm::JobInfo> query(slurm::JobId job) override;
  void cancel(slurm::JobId job) override;
  void hold(slurm::JobId job) override;
  void release(slurm::JobId job) override;
  std::optional<slurm::JobId> submit(const Avoid& avoid) override;

  int64_t now_ms() override;
  void pause(std::chrono::milliseconds time) override;

 private:
  bool is_new(uint64_t id, const slurm::JobInfo& job);

  store::Record record_;
  slurm::Submitter submitter_;
};

}  // namespace sgang::queue
