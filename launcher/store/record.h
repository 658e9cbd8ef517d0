#pragma once

#include "base/file.h"
#include "launcher/job/submission.h"
#include "launcher/store/environment.h"
#include "launcher/store/home.h"
#include "launcher/store/owner.h"
#include "launcher/store/status.h"

namespace sgang::store {

fs::path jobs();

// Makes the home, and closes each of sgang's folders in it to other users. The home itself may be
// a folder of the user's, which keeps its mode.
void secure_home();

// The directory that holds everything about one submission of a job: jobs/NAME/STAMP in the home.
// Its stamp is the time and a random part, because Slurm's job ids repeat.
class Record {
 public:
  explicit Record(fs::path path) : path_(std::move(path)) {}

  static std::string new_stamp();
  // Sets the submission's id.
  static Record create(spec::Submission& submission, const Origin& origin,
                       const std::string& stamp = new_stamp());
  // The latest submission of the job that has this name and owner.
  static std::optional<Record> latest(const std::string& name, const Owner& owner);
  // The latest submission of every job.
  static std::vector<Record> latest_of_each();
  // Every submission under that name, whoever's it is, oldest first.
  static std::vector<Record> all(const std::string& name);
  // Every submission of the job that has this name and owner, oldest first.
  static std::vector<Record> all(const std::string& name, const Owner& owner);

  // Whether its job has not been submitted again.
  bool is_latest() const;

  const fs::path& path() const { return path_; }
  std::string name() const { return path_.parent_path().filename(); }
  std::string id() const { return name() + "/" + path_.filename().native(); }
  static int64_t time_of(const std::string& stamp);
  int64_t submitted_ms() const { return time_of(path_.filename()); }
  fs::path submission_file() const { return path_ / "job.json"; }
  fs::path status_file() const { return path_ / "status.json"; }
  fs::path tensorboard_file() const { return path_ / "tensorboard"; }
  fs::path script() const { return path_ / "job.sbatch"; }
  fs::path logs() const { return path_ / "logs"; }
  // What Slurm itself prints for the job.
  fs::path slurm_output() const { return path_ / "slurm.out"; }
  // This file exists once someone has claimed that batch job, to end or replace it.
  fs::path succession(uint64_t slurm_job) const;

  // Makes an NFS client notice the files that have been made or replaced in it.
  void refresh() const;
  spec::Submission submission() const;
  Status status() const;
  // Reads only the start of the status. Nothing if it has no overview, or is damaged.
  std::optional<Overview> overview() const;
  Origin origin() const;
  // With no project, if the record is too damaged to say.
  Owner owner() const;
  // Nothing if the record is older than that file.
  std::optional<EnvironmentDigests> environment() const;
  Contact contact() const;
  // Nothing if it is being written just now.
  std::optional<Request> request() const;
  std::optional<SlurmEnd> slurm_end() const;
  History history() const;
  std::optional<Board> board() const;
  // The end of what Slurm has printed for the job. Empty if it has printed nothing since that time,
  // and nothing if there is no such file.
  std::optional<std::string> slurm_output_since(int64_t since_ms) const;

  void save(const Status& status, Durability durability = Durability::synced) const;
  void save(const spec::Submission& submission) const;
  void save(const Origin& origin) const;
  void save(const Owner& owner) const;
  void save(const EnvironmentDigests& environment) const;
  void save(const Contact& contact) const;
  void save(const Request& request) const;
  void save(const SlurmEnd& end) const;
  void save(const History& history) const;
  void save(const Board& board) const;
  void forget_contact() const;
  void remove() const;

  // Held for as long as a supervisor runs the job.
  Fd hold_lock() const;
  bool supervised(const Status& status) const;

 private:
  fs::path path_;
};

// Of the records of one name, oldest first, the latest of each owner, in the same order.
std::vector<Record> latest_by_owner(const std::vector<Record>& records);

Shape shape_of(const spec::JobSpec& job);

std::string boot_id();
// The id of the sandbox that this process is in, or empty.
std::string sandbox_id();

}  // namespace sgang::store
