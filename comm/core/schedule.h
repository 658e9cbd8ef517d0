#pragma once

#include <vector>

#include "comm/core/communicator.h"

namespace sgang::comm {

// Elements of an operation's buffer that go to or come from one peer. None if count is 0.
struct Transfer {
  int peer = 0;
  size_t first = 0;
  size_t count = 0;
};

// A rank begins a round when both transfers of the one before have finished.
struct Round {
  Transfer send;
  Transfer receive;
  bool reduce = false;  // what arrives is reduced into the buffer, instead of replacing it
};

// One rank's part in an operation. Messages between two ranks are matched in the order sent.
// Every rank ends an allreduce with the same bits.
std::vector<Round> schedule(const Operation& operation, int rank, int size);

}  // namespace sgang::comm
