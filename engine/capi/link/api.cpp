// The edge for groups, collectives and sums.

#include "engine/capi/link/edge.h"

using namespace sgang;
using namespace sgang::capi::edge;

namespace {

static_assert(SGANG_FLOAT64 == static_cast<int>(comm::DataType::float64) &&
              SGANG_FLOAT16 == static_cast<int>(comm::DataType::float16) &&
              SGANG_MAX == static_cast<int>(comm::Reduction::max) &&
              SGANG_RECEIVE == static_cast<int>(comm::Verb::receive));

// Each generation counts its tickets from 1, so a caller's ticket also names the generation.
constexpr uint64_t tickets_in_generation = uint64_t{1} << 44;

uint64_t first_ticket(const comm::Communicator& communicator) {
  return communicator.generation().number * tickets_in_generation;
}

capi::Group* group_of(sgang_sum* sum) { return sum != nullptr ? &sum->group() : nullptr; }

}  // namespace

int32_t sgang_abi() { return SGANG_ABI; }
const char* sgang_error() { return last_error.c_str(); }

sgang_status sgang_open(int32_t gpu, sgang_group** group) {
  return guarded([&] {
    given(group) = nullptr;
    auto opened = std::make_unique<sgang_group>(gpu);
    if (opened->dismissed()) return SGANG_DISMISSED;
    *group = opened.release();
    return SGANG_OK;
  });
}

void sgang_close(sgang_group* group) { delete group; }

int32_t sgang_rank(const sgang_group* group) {
  return group->dismissed() ? -1 : group->communicator().rank();
}
int32_t sgang_size(const sgang_group* group) {
  return group->dismissed() ? 0 : group->communicator().size();
}
uint64_t sgang_generation(const sgang_group* group) {
  return group->dismissed() ? 0 : group->communicator().generation().number;
}
int32_t sgang_supervised(const sgang_group* group) { return group->recovers_in_place() ? 1 : 0; }
void sgang_require_restart(sgang_group* group, const char* cause) {
  if (group != nullptr) group->require_restart(cause != nullptr ? cause : "the program says so");
}

sgang_status sgang_start(sgang_group* group, int32_t verb, const sgang_buffer* buffer,
                         int32_t reduction, int32_t peer, void* stream, uint64_t* ticket) {
  return operating(group, [&] {
    comm::Communicator& communicator = group->communicator();
    if (verb < 0 || verb > SGANG_RECEIVE) throw InputError("{} is not a verb", verb);
    if (reduction < 0 || reduction > SGANG_MAX)
      throw InputError("{} is not a reduction", reduction);
    if (peer < 0 || peer >= communicator.size())
      throw InputError("there is no rank {} among {}", peer, communicator.size());
    uint64_t& result = given(ticket);
    result = first_ticket(communicator) +
             static_cast<uint64_t>(communicator.start(
                 {.verb = static_cast<comm::Verb>(verb),
                  .buffer = verb == SGANG_BARRIER ? comm::Buffer{} : group->buffer(buffer),
                  .reduction = static_cast<comm::Reduction>(reduction),
                  .peer = peer,
                  .stream = stream}));
    group->note_collective();
  });
}

sgang_status sgang_wait(sgang_group* group, uint64_t ticket) {
  return guarded([&] {
    comm::Communicator& communicator = given(group).communicator();
    const uint64_t first = first_ticket(communicator);
    // This is no fault of the present generation, which goes on.
    if (ticket >= tickets_in_generation && ticket < first)
      throw comm::Broken(std::nullopt, "the generation in which the operation started has ended");
    if (ticket - first >= tickets_in_generation) throw InputError("no operation has this ticket");
    group->operate([&] { communicator.wait(comm::Ticket{ticket - first}); });
  });
}

sgang_status sgang_sum_open(sgang_group* group, uint32_t shards, int32_t wire, double scale,
                            void* stream, sgang_sum** sum) {
  return guarded([&] {
    comm::Fusion::Options options{
        .bucket_bytes = size_t{1} << 20, .scale = scale, .stream = stream};
    if (wire == SGANG_FLOAT16 || wire == SGANG_BFLOAT16) {
      options.compression = static_cast<comm::DataType>(wire);
    } else if (wire != -1) {
      throw InputError("{} is not a type to compress to", wire);
    }
    sgang_sum*& result = given(sum);
    result = new sgang_sum(given(group), shards, options);
  });
}

void sgang_sum_close(sgang_sum* sum) {
  std::shared_ptr<sgang_sum> owned(sum);
  if (sum != nullptr && sum->under_way()) sum->group().keep(std::move(owned));
}

sgang_status sgang_sum_begin(sgang_sum* sum, uint32_t* first, uint32_t* count) {
  return guarded([&] {
    given(first) = given(count) = 0;
    const Share mine = given(sum).begin();
    sum->group().note_collective();
    *first = static_cast<uint32_t>(mine.first);
    *count = static_cast<uint32_t>(mine.count);
  });
}

sgang_status sgang_sum_add(sgang_sum* sum, const sgang_buffer* buffer) {
  return operating(group_of(sum), [&] { sum->add(sum->group().buffer(buffer)); });
}
sgang_status sgang_sum_next(sgang_sum* sum) {
  return guarded([&] { given(sum).next(); });
}
sgang_status sgang_sum_finish(sgang_sum* sum) {
  return operating(group_of(sum), [&] { sum->finish(); });
}
