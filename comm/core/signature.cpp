#include "comm/core/signature.h"

#include <algorithm>
#include <array>

namespace sgang::comm {
namespace {

constexpr int count_bits = signature_bits - 8;
constexpr uint64_t count_mask = (uint64_t{1} << count_bits) - 1;

}  // namespace

Signature signature_of(const Operation& operation) {
  const Verb verb = operation.verb == Verb::receive ? Verb::send : operation.verb;
  const bool reduces = verb == Verb::allreduce || verb == Verb::reduce_scatter;
  uint64_t kind = static_cast<uint64_t>(verb) << 5;
  if (verb == Verb::barrier) return Signature{kind << count_bits};
  kind |= static_cast<uint64_t>(operation.buffer.type) << 2;
  if (reduces) kind |= static_cast<uint64_t>(operation.reduction);
  // There is no room for the root, so it is mixed in.
  const uint64_t root = verb == Verb::broadcast ? operation.peer * uint64_t{0x278dde6e5} : 0;
  return Signature{kind << count_bits | ((operation.buffer.count + root) & count_mask)};
}

std::string_view name_of(Verb verb) {
  constexpr std::array<std::string_view, 8> names{
      "allreduce", "reduce-scatter", "allgather", "broadcast", "barrier", "send", "receive", "?"};
  return names[static_cast<size_t>(verb)];
}

std::string describe(Signature signature) {
  constexpr std::array types{"bytes",    "int32",   "int64",   "float16",
                             "bfloat16", "float32", "float64", "?"};
  constexpr std::array reductions{"sum", "min", "max", "?"};
  const uint64_t kind = static_cast<uint64_t>(signature) >> count_bits;
  const uint64_t count = static_cast<uint64_t>(signature) & count_mask;
  const auto verb = static_cast<Verb>(kind >> 5 & 7);
  const char* const type = types[kind >> 2 & 7];
  if (verb == Verb::barrier) return "a barrier";
  if (verb == Verb::broadcast)
    return fmt::format("a broadcast of {} whose root and size give #{}", type, count);
  if (verb == Verb::send) return fmt::format("a transfer of {} {}", count, type);
  if (verb == Verb::allgather) return fmt::format("an allgather of {} {}", count, type);
  return fmt::format("{} {} ({}) of {} {}", verb == Verb::allreduce ? "an" : "a", name_of(verb),
                     reductions[kind & 3], count, type);
}

void require_valid(const Operation& operation, int size) {
  if (operation.peer < 0 || operation.peer >= size) {
    throw Error("there is no rank {} among {}", operation.peer, size);
  }
}

void require_issued(Ticket ticket, uint64_t issued) {
  if (static_cast<uint64_t>(ticket) > issued) throw InputError("no operation has this ticket");
}

int rank_of(const Generation& generation, MemberId self) {
  const auto found = std::ranges::find(generation.members, self, &Member::id);
  if (found == generation.members.end()) {
    throw Error("member {} is not in generation {}", self, generation.number);
  }
  return static_cast<int>(found - generation.members.begin());
}

}  // namespace sgang::comm
