#pragma once

// What a rank asks of a named operation, and what it is told when the others have asked too.

#include <compare>
#include <optional>
#include <string>
#include <vector>

#include "comm/core/buffer.h"

namespace sgang::comm {

enum class Collective : uint8_t {
  allreduce,
  reduce_scatter,
  allgather,
  broadcast,
  barrier,
  alltoall,
  join,
  shutdown  // has no match: it tells the coordinator not to wait for this rank
};
enum class Combine : uint8_t { sum, min, max, product, average };

std::string_view name_of(Collective collective);
std::string_view name_of(Combine combine);

struct TensorSpec {
  DataType type = DataType::byte;
  Memory memory = Memory::host;
  std::string label;  // the framework's name for the type, which the ranks must agree on too
  std::vector<uint64_t> shape;

  size_t count() const { return shape.empty() ? 1 : shape[0] * row_count(); }
  // The values at one index of the first dimension.
  size_t row_count() const;
  bool operator==(const TensorSpec&) const = default;
};

// Requests with the same key are one operation.
struct RequestKey {
  std::vector<int> ranks;  // those that take part, in the order of their rows; none for all
  std::string name;

  std::vector<int> members(int size) const;
  auto operator<=>(const RequestKey&) const = default;
};

struct NamedRequest {
  RequestKey key;
  Collective collective = Collective::barrier;
  Combine combine = Combine::sum;
  int root = 0;
  double prescale = 1;
  double postscale = 1;
  std::vector<TensorSpec> tensors;
  std::vector<uint64_t> splits;  // of an alltoall: the rows for each member

  bool operator==(const NamedRequest&) const = default;
};

// Throws InputError for a request of `rank` that would be wrong whatever the others ask.
void require_valid(const NamedRequest& request, int rank, int size);

struct Match {
  RequestKey key;
  std::string error;  // if it is not empty, nothing is to be run
  // For a rank that has joined, and takes part with zeros.
  std::optional<NamedRequest> stand_in;
  // Of an allgather or alltoall: for each tensor in turn, the rows that come from each member.
  std::vector<uint64_t> rows;
  int last_to_join = 0;

  bool operator==(const Match&) const = default;
};

// Requests go to the coordinator, matches come back, and a failure goes either way.
struct NegotiationMessage {
  std::vector<NamedRequest> requests;
  std::vector<Match> matches;
  std::string failure;

  bool operator==(const NegotiationMessage&) const = default;
};

std::string encode(const NegotiationMessage& message);
NegotiationMessage decode_negotiation(std::string_view bytes);

}  // namespace sgang::comm
