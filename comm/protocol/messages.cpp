#include "comm/protocol/messages.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "comm/protocol/place_json.h"

namespace sgang::comm {

static std::string read_address(const Json& json) {
  const auto bytes = from_hex(json.at("address").get<std::string>());
  if (!bytes) throw Error("an address is not hexadecimal");
  return *bytes;
}

static void to_json(Json& json, const Member& member) {
  json = {{"id", member.id},
          {"name", member.name},
          {"address", to_hex(member.address)},
          {"host", member.host}};
}
static void from_json(const Json& json, Member& member) {
  member = {json.at("id").get<MemberId>(), json.at("name").get<std::string>(), read_address(json),
            json.at("host").get<uint64_t>()};
}
SGANG_JSON_FIELDS(Generation, number, members, nccl_id)

}  // namespace sgang::comm

namespace sgang::protocol {

static void to_json(Json& json, const Address& address) {
  json = {{"rank", address.rank}, {"address", to_hex(address.bytes)}};
}
static void from_json(const Json& json, Address& address) {
  address = {json.at("rank").get<int>(), comm::read_address(json)};
}

SGANG_JSON_FIELDS(GpuUse, uuid, name, utilization, memory_used, memory_total)
SGANG_JSON_FIELDS(Beat, gpus, step, saving)
SGANG_JSON_FIELDS(Hello, protocol, secret, launch, task, tasks, endpoint, member)
SGANG_JSON_FIELDS(Release, last, succeeded)
SGANG_JSON_FIELDS(Keeping, port)
SGANG_JSON_FIELDS(LoopBegan, loop, step, total, from_disk)
SGANG_JSON_FIELDS(Notice, text)
SGANG_JSON_FIELDS(Stores, stores)
SGANG_JSON_FIELDS(Started, member, pid)
SGANG_JSON_FIELDS(Exited, member, code, signal, frozen, last_lines, out_of_memory)
SGANG_JSON_FIELDS(Start, member, place, pmix_generation, echo, record, job, exports, saved_step)
SGANG_JSON_FIELDS(Signal, number)
SGANG_JSON_FIELDS(Declare, recovery)
SGANG_JSON_FIELDS(Joined, generation, step, transport)
SGANG_JSON_FIELDS(Resumed, step)
SGANG_JSON_FIELDS(Stepped, step, total, loss, samples_per_second, lr, loss_scale, skipped_steps,
                  memory, gpu_memory)
SGANG_JSON_FIELDS(Evaluated, step, loss, accuracy)
SGANG_JSON_FIELDS(Saved, step, loop)
SGANG_JSON_FIELDS(Failed, reason, fails_rank)
SGANG_JSON_FIELDS(Fetch, generation, ranks)
SGANG_JSON_FIELDS(RoleSize, name, count)
SGANG_JSON_FIELDS(SlotRange, first, count)
SGANG_JSON_FIELDS(MemberRun, slot, id, host, block_size, blocks, cycle)
SGANG_JSON_FIELDS(Difference, base, roles, first_server, removed, added)
SGANG_JSON_FIELDS(Issue, generation, rank, size, difference, addresses)
SGANG_JSON_FIELDS(Addresses, generation, addresses)
SGANG_JSON_FIELDS(Peers, generation)
SGANG_JSON_FIELDS(Abort, generation, lost, reason)
SGANG_JSON_FIELDS(Regroup, generation)

static void to_json(Json& json, const Ready& ready) {
  json = {{"address", to_hex(ready.address)}, {"cause", ready.cause}, {"host", ready.host}};
}
static void from_json(const Json& json, Ready& ready) {
  ready = {comm::read_address(json), json.at("cause").get<std::string>(),
           json.at("host").get<uint64_t>()};
}

namespace {

// In the order of Message's alternatives.
constexpr auto type_names = std::to_array<std::string_view>(
    {"beat",  "hello",   "started",    "exited",     "warned",    "start",   "signal", "release",
     "ready", "joined",  "resumed",    "stepped",    "evaluated", "saved",   "failed", "issue",
     "abort", "regroup", "stop",       "dismiss",    "concluded", "declare", "fetch",  "addresses",
     "peers", "keeping", "loop_began", "loop_ended", "notice",    "stores",  "halt",   "died"});
static_assert(type_names.size() == std::variant_size_v<Message>);

template <size_t Index = 0>
Message read_message(std::string_view type, const Json& json) {
  if constexpr (Index == type_names.size()) {
    throw Error("unknown message {}", quote(type));
  } else {
    if (type != type_names[Index]) return read_message<Index + 1>(type, json);
    std::variant_alternative_t<Index, Message> message;
    if constexpr (!std::is_empty_v<decltype(message)>) json.get_to(message);
    return message;
  }
}

}  // namespace

std::string encode(const Message& message) {
  Json json;
  std::visit(
      [&]<typename T>(const T& value) {
        if constexpr (!std::is_empty_v<T>) json = value;
      },
      message);
  json["type"] = type_names[message.index()];
  return dump_json(json);
}

Message decode(std::string_view text) {
  try {
    Json json = parse_json(text);
    // JSON writes a number that is not finite as null.
    if (const auto loss = json.find("loss"); loss != json.end() && loss->is_null())
      *loss = std::numeric_limits<double>::quiet_NaN();
    return read_message(json.at("type").get<std::string>(), json);
  } catch (const Json::exception& error) {
    throw Error("malformed message: {}", error.what());
  }
}

}  // namespace sgang::protocol
