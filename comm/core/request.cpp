#include "comm/core/request.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace sgang::comm {
namespace {

// Both directions of the wire format follow this one list of fields.
template <typename Archive, typename Value>
void each_field(Archive& archive, Value& value) {
  using Plain = std::remove_const_t<Value>;
  if constexpr (std::is_same_v<Plain, TensorSpec>) {
    archive(value.type, value.memory, value.label, value.shape);
  } else if constexpr (std::is_same_v<Plain, RequestKey>) {
    archive(value.ranks, value.name);
  } else if constexpr (std::is_same_v<Plain, NamedRequest>) {
    archive(value.key, value.collective, value.combine, value.root, value.prescale, value.postscale,
            value.tensors, value.splits);
  } else if constexpr (std::is_same_v<Plain, Match>) {
    archive(value.key, value.error, value.stand_in, value.rows, value.last_to_join);
  } else {
    archive(value.requests, value.matches, value.failure);
  }
}

struct FieldWriter {
  std::string bytes;

  void operator()(const auto&... values) { (put(values), ...); }
  template <typename T>
  void put(const T& value) {
    if constexpr (std::is_scalar_v<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (requires { value.has_value(); }) {
      put(value.has_value());
      if (value) put(*value);
    } else if constexpr (requires { value.begin(); }) {
      put(static_cast<uint32_t>(value.size()));
      for (const auto& each : value) put(each);
    } else {
      each_field(*this, value);
    }
  }
};

struct FieldReader {
  std::string_view bytes;

  void operator()(auto&... values) { (get(values), ...); }
  void require(size_t size) const {
    if (bytes.size() < size) throw Error("a message about named operations is cut short");
  }
  template <typename T>
  void get(T& value) {
    if constexpr (std::is_scalar_v<T>) {
      require(sizeof value);
      bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
      bytes.remove_prefix(sizeof value);
    } else if constexpr (requires { value.has_value(); }) {
      uint8_t present = 0;
      get(present);
      if (present != 0) get(value.emplace());
    } else if constexpr (requires { value.begin(); }) {
      uint32_t size = 0;
      get(size);
      require(size);
      value.resize(size);
      for (auto& each : value) get(each);
    } else {
      each_field(*this, value);
    }
  }
};

void require_valid_ranks(const NamedRequest& request, int rank, int size) {
  std::vector<int> ranks = request.key.ranks;
  std::ranges::sort(ranks);
  const auto takes_part = [&](int one) {
    return ranks.empty() ? one >= 0 && one < size : std::ranges::binary_search(ranks, one);
  };
  if (!ranks.empty() && (ranks.front() < 0 || ranks.back() >= size))
    throw InputError("there is no rank {} among {}", ranks[0] < 0 ? ranks[0] : ranks.back(), size);
  if (std::ranges::adjacent_find(ranks) != ranks.end()) throw InputError("a rank is given twice");
  if (!takes_part(rank)) throw InputError("rank {} is not among those that take part", rank);
  if (request.collective == Collective::broadcast && !takes_part(request.root))
    throw InputError("the root, rank {}, is not among those that take part", request.root);
}

void require_valid_splits(const NamedRequest& request, size_t members) {
  if (request.tensors.size() != 1) throw InputError("alltoall takes one tensor");
  const uint64_t rows = request.tensors[0].shape[0];
  const auto& splits = request.splits;
  if (splits.size() != members)
    throw InputError("alltoall has {} splits for {} ranks", splits.size(), members);
  if (std::ranges::max(splits) > rows || std::reduce(splits.begin(), splits.end()) > rows)
    throw InputError("alltoall's splits add up to more than the tensor's {} rows", rows);
}

}  // namespace

std::string_view name_of(Collective collective) {
  constexpr std::array<std::string_view, 8> names{"allreduce", "reducescatter", "allgather",
                                                  "broadcast", "barrier",       "alltoall",
                                                  "join",      "shutdown"};
  return names.at(static_cast<size_t>(collective));
}

std::string_view name_of(Combine combine) {
  constexpr std::array<std::string_view, 5> names{"sum", "min", "max", "product", "average"};
  return names.at(static_cast<size_t>(combine));
}

size_t TensorSpec::row_count() const {
  size_t values = 1;
  for (size_t i = 1; i < shape.size(); ++i) values *= shape[i];
  return values;
}

std::vector<int> RequestKey::members(int size) const {
  if (!ranks.empty()) return ranks;
  std::vector<int> all(size);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

void require_valid(const NamedRequest& request, int rank, int size) {
  using enum Collective;
  require_valid_ranks(request, rank, size);
  const Collective kind = request.collective;
  const bool reduces = kind == allreduce || kind == reduce_scatter;
  const bool scales = request.prescale != 1 || request.postscale != 1;
  if (!std::isfinite(request.prescale) || !std::isfinite(request.postscale))
    throw InputError("a scale factor is not finite");
  if (!reduces && (scales || request.combine != Combine::sum))
    throw InputError("{} takes no reduction and no scale factor", name_of(kind));
  if ((kind == barrier || kind == join) != request.tensors.empty())
    throw InputError("{} cannot take {} tensors", name_of(kind), request.tensors.size());
  for (const TensorSpec& tensor : request.tensors) {
    if (tensor.shape.empty() && kind != allreduce && kind != broadcast)
      throw InputError("{} needs a tensor with at least one dimension", name_of(kind));
    if (tensor.memory == Memory::host) continue;
    if (request.combine == Combine::product)
      throw InputError("a product is taken only in host memory");
    if (!cuda::is_real(tensor.type) && (scales || request.combine == Combine::average))
      throw InputError("integers are scaled or averaged only in host memory");
  }
  if (kind == alltoall) require_valid_splits(request, request.key.members(size).size());
}

std::string encode(const NegotiationMessage& message) {
  FieldWriter writer;
  writer(message);
  return std::move(writer.bytes);
}

NegotiationMessage decode_negotiation(std::string_view bytes) {
  NegotiationMessage message;
  FieldReader{bytes}(message);
  return message;
}

}  // namespace sgang::comm
