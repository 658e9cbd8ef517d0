#pragma once

// A script is one shell. Its job file has several: `setup`, each rank's and `teardown`, and only
// exported variables pass from the first to the others. This makes the lines that carry the rest.

#include "launcher/import/sbatch/names.h"
#include "launcher/import/sbatch/script.h"

namespace sgang::import::sbatch {

class Handover {
 public:
  // Each statement that goes to `setup`.
  void add_to_setup(const Statement& statement, const Script& script);
  // A variable that the later shells have anyway.
  void add_exported(const std::string& name) { exported_.insert(name); }
  bool is_set(std::string_view name) const { return in_setup_.bare.contains(name); }

  // Has `setup` work out a word of bash once, and returns the variable that then holds it.
  std::string evaluate_once(const std::string& word, const std::string& purpose);
  // A line for the end of `setup`.
  void run_once(std::string line) { lines_.push_back(std::move(line)); }

  // The lines that must stand before `text` in a later shell. `restores_ranks` is for one in which
  // a launcher's framework may have replaced the script's own WORLD_SIZE and the like.
  Words lines_before(const std::string& text, bool restores_ranks);
  // Once every later text has been seen.
  Words end_of_setup() const;

 private:
  Names used_by(const std::string& text) const;

  Names in_setup_;
  bool sources_ = false;  // it reads other files, which may set anything
  NameSet exported_;
  NameSet arrays_;
  std::map<std::string, std::string, std::less<>> functions_;    // with their text
  std::map<std::string, std::string, std::less<>> assignments_;  // the same
  std::map<std::string, std::string> evaluated_;                 // each word's variable
  NameSet taken_;
  Words lines_;
  NameSet wanted_;
  NameSet wanted_arrays_;
  NameSet wanted_functions_;
};

}  // namespace sgang::import::sbatch
