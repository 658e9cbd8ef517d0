#pragma once

// A generation's members, and how they travel: as the difference from the generation before.

#include <span>

#include "comm/protocol/messages.h"

namespace sgang::protocol {

struct ListedMember {
  int slot = 0;  // its rank number in the job, which a replacement inherits
  MemberId id = 0;
  int host = 0;

  bool operator==(const ListedMember&) const = default;
};

// Turns members in the order of their slots into members in the order of their ranks.
//
// A member whose slot is below the number of members has that rank. The others fill the holes:
// the highest worker takes the lowest hole, so that it keeps it through further losses, and
// parameter servers take what is left. If that would make a server rank 0, the highest worker
// moves there instead.
std::vector<ListedMember> in_rank_order(std::span<const ListedMember> by_slot, int first_server);

// Fills in `removed` and `added`. Both lists are in the order of their slots.
Difference difference_between(std::span<const ListedMember> before,
                              std::span<const ListedMember> after);

// One member's copy of the list. It must be given all of that member's Issues, in order.
class MemberList {
 public:
  // Throws Error, and changes nothing, if the Issue does not fit the list.
  void apply(const Issue& issue);

  uint64_t generation() const { return generation_; }
  // By rank.
  const std::vector<ListedMember>& members() const { return by_rank_; }
  // "worker-2"
  std::string name_of(int slot) const;

 private:
  uint64_t generation_ = 0;
  std::vector<RoleSize> roles_;
  std::vector<ListedMember> by_slot_;
  std::vector<ListedMember> by_rank_;
};

}  // namespace sgang::protocol
