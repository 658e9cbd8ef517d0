#pragma once

#include <functional>
#include <vector>

#include "comm/core/communicator.h"
#include "comm/core/request.h"

namespace sgang::comm {

// Blocking collectives among some of a communicator's ranks, in parts of any length. What the
// communicator has a collective for goes to that, and the rest is made of sends and receives.
class Subgroup {
 public:
  // Gives memory for what is received before it is combined, which lasts until the next call.
  using Scratch = std::function<void*(size_t bytes, Memory memory)>;
  // One for each member, in their order.
  using Parts = std::vector<Buffer>;

  Subgroup(Communicator& communicator, const RequestKey& key, cuda::Device* device, void* stream,
           Scratch scratch);

  size_t size() const { return members_.size(); }
  size_t place() const { return place_; }
  // Cuts between rows. The first members get those that are left over.
  Parts even_parts(const Buffer& buffer, size_t row_count) const;

  // These two take an average as a sum.
  void allreduce(const Buffer& buffer, Combine combine);
  void reduce_scatter(const Parts& parts, Combine combine);
  // The parts lie side by side.
  void allgather(const Parts& parts);
  // Leaves out this rank's own part.
  void alltoall(const Parts& outgoing, const Parts& incoming);
  void broadcast(const Buffer& buffer, int root);

 private:
  struct Message {
    Verb verb;
    Buffer buffer;
    size_t place;  // of the other end, modulo the size
  };
  void transfer(const std::vector<Message>& messages);

  Communicator& communicator_;
  bool whole_;
  std::vector<int> members_;
  size_t place_;
  cuda::Device* device_;
  void* stream_;
  Scratch scratch_;
};

}  // namespace sgang::comm
