#pragma once

// Finds the job that a user means. Several projects and clusters may each have one of a name. A
// job's full name, NAME/TIME or the path of its record, means the same everywhere.

#include "launcher/store/record.h"

namespace sgang::queue {

// How far from its project a job can be reached by its name.
enum class Purpose : uint8_t {
  read,     // from anywhere
  cancel,   // from anywhere, if it is the only one that has not ended
  control,  // from its project or a folder in that, and from where it was submitted
  destroy,  // from its project, and from where it was submitted
};

struct Job {
  std::string name;
  std::string stamp;  // of the submission that is meant
  store::Owner owner;
  bool is_array = false;
  std::vector<store::Record> records;  // of that submission: its own, or its tasks'
  std::vector<store::Record> earlier;  // of the submissions before it
  std::string note;                    // says whose it is, if other jobs or commands have its name

  std::string full_name() const { return name + "/" + stamp; }
  // Throws InputError for an array.
  const store::Record& only_record() const;
};

// Throws InputError if there is none, or the name does not say which.
Job find_job(const std::string& name, Purpose purpose);
// The same, and prints its note.
Job require_job(const std::string& name, Purpose purpose);

// Whether a command that destroys things may take a job for this folder's and this cluster's.
bool is_from_here(const store::Record& record);

// The cluster that a job is on, if that is not this one. Slurm's commands cannot reach it there.
std::optional<std::string> other_cluster_of(const store::Record& record);

}  // namespace sgang::queue
