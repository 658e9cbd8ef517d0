#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace sgang::comm {

class AddressBook;

// Names one process for the life of a supervisor. A replacement gets a new id, whatever its name.
using MemberId = uint64_t;

struct Member {
  MemberId id = 0;
  std::string name;     // for messages: "worker-2"
  std::string address;  // opaque bytes from Endpoint::address(); empty if it must be fetched
  uint64_t host = 0;    // equal for members that can share memory
};

// One fixed set of ranks. A member's rank is its position. Any change makes a new generation.
struct Generation {
  uint64_t number = 0;
  std::vector<Member> members;  // rank 0 always has its address
  std::string nccl_id;          // empty unless the back end is NCCL
  // Fetches the addresses that `members` lacks. It may be null if none is lacking.
  std::shared_ptr<AddressBook> address_book;
};

}  // namespace sgang::comm
