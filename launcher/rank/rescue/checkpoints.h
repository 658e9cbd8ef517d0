#pragma once

#include <functional>

#include "engine/checkpoint/parts.h"
#include "launcher/job/submission.h"
#include "launcher/rank/rescue/peers.h"

namespace sgang::rank::rescue {

enum class PartKind : uint8_t { state, notes };
SGANG_ENUM_NAMES(PartKind, "state", "notes")

// A state that the ranks might go on from.
struct Offer {
  bool found = false;
  std::string name;  // for people
  bool from_disk = false;
  bool own_submission = true;
  int ranks = 1;
  bool replicated = false;
  std::optional<Choice> choice;  // if it is in memory
  std::string folder;            // otherwise
  std::string problem;           // why it cannot be read, where that is known already
};
SGANG_JSON_FIELDS(Offer, found, name, from_disk, own_submission, ranks, replicated, choice, folder,
                  problem)

// The checkpoints of rescued state. Each agent writes the parts that it holds, and the one that has
// asked them to publishes the manifest.
class Checkpoints {
 public:
  // `directory` is the job's checkpoint.dir as this node sees it, or empty if it cannot.
  Checkpoints(const spec::Submission& submission, fs::path directory, const Peers& peers)
      : submission_(submission), directory_(std::move(directory)), peers_(peers) {}

  // Newest first.
  std::vector<Offer> offers(const Label& who) const;
  SharedBytes read(const Label& who, const Offer& offer, PartKind kind, int rank) const;

  // False if it has been written before. Throws Error, and then leaves nothing behind. One
  // thread at a time may call it.
  bool save(const Choice& choice);
  // Answers the request that save() sends.
  Json write(const Json& request, const Memory& memory) const;

 private:
  fs::path directory_of(const Label& label) const;
  std::vector<checkpoint::Part> have_written(const Choice& choice, const std::string& folder) const;

  const spec::Submission& submission_;
  fs::path directory_;
  const Peers& peers_;
  std::map<uint64_t, uint64_t> incarnations_;  // by loop
  std::map<uint64_t, Label> saved_;
  uint64_t saves_ = 0;
};

// Calls `work` for each agent, many at once. Rethrows the first error, when all have ended.
void for_each_agent(const std::vector<int>& agents, const std::function<void(int)>& work);

}  // namespace sgang::rank::rescue
