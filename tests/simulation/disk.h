#pragma once

// The shared file system, with the job's record and its checkpoints.

#include <set>

#include "launcher/queue/state/job_access.h"
#include "scheduler.h"

namespace sgang::simulation {

struct World;
class Keeper;

struct Disk {
  store::Status status;
  store::Request request;  // its space is set aside, so it can be written on a full disk
  std::optional<slurm::JobId> batch_job;
  std::set<uint64_t> claims;
  Keeper* contact = nullptr;
  Keeper* lock = nullptr;
  Ms home_full_until = 0;

  uint64_t checkpoint = 0;  // its step; 0 for none
  Ms checkpoints_full_until = 0;
};

// The record and Slurm, for sgang's own code running in a fiber on that node.
class Access final : public queue::JobAccess {
 public:
  Access(World& world, Fiber& fiber, int node) : world_(world), fiber_(fiber), node_(node) {}

  store::Status status() override;
  void save(const store::Status& status) override;
  store::Request request() override;
  void save(const store::Request& request) override;
  void log(uint64_t number, const std::string& line) override;
  bool supervised(const store::Status& status) override;

  std::optional<slurm::JobId> batch_job() override;
  void set_batch_job(slurm::JobId job) override;
  bool claim(slurm::JobId job) override;
  void unclaim(slurm::JobId job) override;
  bool claimed(slurm::JobId job) override;

  std::optional<slurm::JobInfo> query(slurm::JobId job) override;
  void cancel(slurm::JobId job) override;
  void hold(slurm::JobId job) override;
  void release(slurm::JobId job) override;
  std::optional<slurm::JobId> submit(const queue::Avoid& avoid) override;

  int64_t now_ms() override;
  void pause(std::chrono::milliseconds time) override { fiber_.sleep(time.count()); }

 private:
  Disk& reach(bool needs_space = false);
  void ask_slurm(const std::function<void()>& effect);

  World& world_;
  Fiber& fiber_;
  int node_;
};

}  // namespace sgang::simulation
