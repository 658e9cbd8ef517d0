#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace sgang::comm {

// Names one process for the life of a supervisor. A replacement gets a new id, whatever its name.
using MemberId = uint64_t;

struct Member {
  MemberId id = 0;
  std::string name;     // for messages: "worker-2"
  std::string address;  // opaque bytes from Endpoint::address()

  bool operator==(const Member&) const = default;
};

// One fixed set of ranks. A member's rank is its position. Any change makes a new generation.
struct Generation {
  uint64_t number = 0;
  std::vector<Member> members;
  std::string nccl_id;  // empty unless the back end is NCCL

  bool operator==(const Generation&) const = default;
};

}  // namespace sgang::comm
