#pragma once

// What the agents hold of a loop's state, and the choice of what the ranks go on from. No I/O.
//
// A *copy* has a rank's large tensors, after some number of updates. A *note* has its small state.
// A rank writes one at each *commit*, where its loop can begin, and commits are numbered by their
// *mark*. An *attempt* is one start of all the programs, and what two attempts made is never mixed.

#include <optional>
#include <set>
#include <vector>

#include "base/json.h"

namespace sgang::rank::rescue {

struct Label {
  uint64_t loop = 0;  // which of the script's
  int attempt = 0;
  int rank = 0;  // the program's own number: an agent may serve several
  int ranks = 1;
  bool asked = false;  // the script has called sgang.keep
  uint64_t mark = 0;   // of the last commit
  uint64_t updates = 0;
  // Of a copy alone.
  uint64_t step = 0;
  uint64_t bytes = 0;
  bool in_step = false;     // it was made after an update, and before the next commit
  bool replicated = false;  // it serves every rank

  bool operator==(const Label&) const = default;
};
SGANG_JSON_FIELDS(Label, loop, attempt, rank, ranks, asked, mark, updates, step, bytes, in_step,
                  replicated)

struct Holdings {
  std::vector<Label> copies;
  std::vector<Label> commits;
  std::set<int> own_ranks;  // the others' notes have come from a partner

  bool is_home_of(int rank) const { return own_ranks.contains(rank); }
};
SGANG_JSON_FIELDS(Holdings, copies, commits, own_ranks)

// A rank may be a commit behind another in its step, and one more at the start of an epoch.
inline constexpr uint64_t most_replayed_commits = 2;

// A state that is whole. Agents are given by their place in the list of holdings.
struct Choice {
  Label copy;
  uint64_t mark = 0;  // of the commit to begin at
  // For each rank, an agent that has its copy. If that is replicated, all the agents that have it.
  std::vector<int> copies;
  std::vector<int> notes;  // for each rank
};
SGANG_JSON_FIELDS(Choice, copy, mark, copies, notes)

// The one with the most updates, in the latest attempt that has any.
std::optional<Choice> choose(const std::vector<Holdings>& agents, uint64_t loop);

}  // namespace sgang::rank::rescue
