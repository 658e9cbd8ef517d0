#pragma once

// Finds the code that a command runs, without running it: the files that it names, the scripts and
// settings that those name, and the modules beside them that they import.

#include <map>
#include <set>

#include "launcher/job/job_spec.h"
#include "launcher/process/process.h"

namespace sgang::provenance {

struct Code {
  // The scripts and programs of the project that the command itself runs, or else its first word.
  std::string program;
  // A digest of each, by its path from where the ranks start. The job's setup, modules and image
  // are here too, under their keys in brackets.
  std::map<std::string, std::string> files;
  // Those of the files that are settings, wherever they are named. People edit them at any time.
  std::set<std::string> configs;
  // The pretrained models, and the data that the job file names. A run may also write these.
  std::set<std::string> inputs;
  std::set<std::string> variables;  // that these read from the environment
};

// Leaves out what lies in `checkpoints`. To stand for the code of an earlier time, a file that was
// written after `as_of_ms` gets a digest that matches none.
Code find_code(const spec::JobSpec& job, const process::Environment& environment,
               const fs::path& checkpoints, int64_t as_of_ms = INT64_MAX);

// Of a larger file it reads `most_bytes`, in pieces from all over. Empty if it cannot be read.
std::string digest_of_file(const fs::path& path, size_t most_bytes);

// Of the git repository that holds the folder. Empty if there is none.
std::string commit_at(const fs::path& folder);

}  // namespace sgang::provenance
