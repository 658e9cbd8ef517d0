#pragma once

// A connection between two tasks of a job. Each end shows that it has the job's secret.

#include <optional>
#include <string>

#include "base/fd.h"
#include "comm/protocol/messages.h"

namespace sgang::rank {

class Link {
 public:
  enum class Kind : char { proof, lead, ready, run, output, error_output, beat, status };
  struct Frame {
    Kind kind{};
    std::string bytes;
  };

  // These give nothing if the other end is not there, or is not of this job.
  static std::optional<Link> call(const protocol::Endpoint& task);
  static std::optional<Link> answer(Fd socket);

  int descriptor() const { return socket_.get(); }
  // These wait. They fail when the other end has gone.
  bool send(Kind kind, std::string_view bytes = {}) const;
  std::optional<Frame> receive(size_t limit = size_t{16} << 20) const;

 private:
  explicit Link(Fd socket) : socket_(std::move(socket)) {}
  static std::optional<Link> greet(Fd socket, const std::string& own_side,
                                   const std::string& other_side);

  Fd socket_;
};

}  // namespace sgang::rank
