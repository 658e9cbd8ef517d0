#pragma once

#include <chrono>

#include "launcher/slurm/job_info.h"
#include "launcher/store/status.h"

namespace sgang::queue {

// What a new batch job must keep away from.
struct Avoid {
  std::vector<std::string> nodes;
  // A node that died at this time could not be left out. The job must not start before Slurm has
  // had time to notice that death.
  std::optional<int64_t> death_ms;
};

// One job's record and its batch job in Slurm. Any call but now_ms() and pause() may throw Error.
// A request to Slurm that throws may still have taken effect; a write that throws has not.
class JobAccess {
 public:
  JobAccess() = default;
  JobAccess(const JobAccess&) = delete;
  JobAccess& operator=(const JobAccess&) = delete;
  virtual ~JobAccess() = default;

  virtual store::Status status() = 0;
  // Fails on a full disk.
  virtual void save(const store::Status& status) = 0;
  virtual store::Request request() = 0;
  // Works on a full disk, unless its file system copies on write.
  virtual void save(const store::Request& request) = 0;
  // Starts the supervisors' log of that number with one line.
  virtual void log(uint64_t number, const std::string& line) = 0;
  // Whether the supervisor that wrote this status is alive. Another host can tell only by the age
  // of the heartbeat, which is good for 30 s.
  virtual bool supervised(const store::Status& status) = 0;

  // The batch job that stands for the record. There is none under `sgang run`.
  virtual std::optional<slurm::JobId> batch_job() = 0;
  virtual void set_batch_job(slurm::JobId job) = 0;
  // Takes on ending or replacing that batch job, whose supervisor writes nothing from then on.
  // False if someone else has.
  virtual bool claim(slurm::JobId job) = 0;
  virtual void unclaim(slurm::JobId job) = 0;
  virtual bool claimed(slurm::JobId job) = 0;

  // Nothing if Slurm has forgotten it.
  virtual std::optional<slurm::JobInfo> query(slurm::JobId job) = 0;
  virtual void cancel(slurm::JobId job) = 0;
  virtual void hold(slurm::JobId job) = 0;
  virtual void release(slurm::JobId job) = 0;
  // Nothing if the partition is too small without `avoid.nodes`, which must then not be empty.
  virtual std::optional<slurm::JobId> submit(const Avoid& avoid) = 0;

  virtual int64_t now_ms() = 0;  // since 1970
  virtual void pause(std::chrono::milliseconds time) = 0;
};

}  // namespace sgang::queue
