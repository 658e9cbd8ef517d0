// The edge: checks what C has passed, and turns exceptions into statuses.

#include "engine/capi/run.h"
#include "engine/data/order.h"

using namespace sgang;

struct sgang_group : capi::Group {
  using Group::Group;
};
struct sgang_sum : capi::Sum {
  using Sum::Sum;
};
struct sgang_state {
  const capi::State& to_load;
  capi::State* to_save = nullptr;
};
struct sgang_run {
  sgang_run(capi::Group& group, capi::Run::Program program)
      : run(group, config, std::move(program)) {}
  engine::Config config;
  capi::Run run;
};

namespace {

static_assert(SGANG_FLOAT64 == static_cast<int>(comm::DataType::float64) &&
              SGANG_FLOAT16 == static_cast<int>(comm::DataType::float16) &&
              SGANG_MAX == static_cast<int>(comm::Reduction::max) &&
              SGANG_RECEIVE == static_cast<int>(comm::Verb::receive));

thread_local std::string last_error;

template <typename Work>
sgang_status guarded(const Work& work) {
  const auto fail = [](const std::exception& error, sgang_status status) {
    last_error = error.what();
    return status;
  };
  try {
    if constexpr (std::is_void_v<decltype(work())>) {
      work();
      return SGANG_OK;
    } else {
      return work();
    }
  } catch (const comm::Broken& error) {
    return fail(error, SGANG_BROKEN);
  } catch (const InputError& error) {
    return fail(error, SGANG_BAD_INPUT);
  } catch (const std::exception& error) {
    return fail(error, SGANG_FAILED);
  }
}

template <typename T>
T& given(T* pointer) {
  if (pointer == nullptr) throw InputError("an argument is null");
  return *pointer;
}

template <typename Work>
sgang_status operating(capi::Group* group, const Work& work) {
  return guarded([&] { given(group).operate(work); });
}

capi::Group* group_of(sgang_sum* sum) { return sum != nullptr ? &sum->group() : nullptr; }

// The supervisor is told of what no restart would cure.
sgang_status between_steps(sgang_run* run, sgang_status (capi::Run::*work)()) {
  const sgang_status status = guarded([&] { return (given(run).run.*work)(); });
  if (status == SGANG_BAD_INPUT && run != nullptr)
    run->run.group().membership().report(protocol::Failed{last_error});
  return status;
}

capi::State& to_save(sgang_state* state) { return given(given(state).to_save); }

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
int32_t sgang_supervised(const sgang_group* group) {
  return group->membership().supervised() ? 1 : 0;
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
    result = static_cast<uint64_t>(communicator.start(
        {.verb = static_cast<comm::Verb>(verb),
         .buffer = verb == SGANG_BARRIER ? comm::Buffer{} : group->buffer(buffer),
         .reduction = static_cast<comm::Reduction>(reduction),
         .peer = peer,
         .stream = stream}));
  });
}

sgang_status sgang_wait(sgang_group* group, uint64_t ticket) {
  return operating(group, [&] { group->communicator().wait(comm::Ticket{ticket}); });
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
    const Share mine = given(sum).begin();
    given(first) = static_cast<uint32_t>(mine.first);
    given(count) = static_cast<uint32_t>(mine.count);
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

sgang_status sgang_state_put(sgang_state* state, const char* name, const uint64_t* shape,
                             uint32_t dimensions, const sgang_buffer* values) {
  return guarded([&] {
    if (dimensions > 0) given(shape);
    to_save(state).put({&given(name), {shape, shape + dimensions}}, values);
  });
}

sgang_status sgang_state_put_note(sgang_state* state, const void* bytes, uint64_t size) {
  return guarded([&] { to_save(state).put_note({&given(static_cast<const char*>(bytes)), size}); });
}

sgang_status sgang_state_get(const sgang_state* state, const char* name, const float** values,
                             uint64_t* count) {
  return guarded([&] {
    const std::span<const float> found = given(state).to_load.get(&given(name));
    given(values) = found.data();
    given(count) = found.size();
  });
}

sgang_status sgang_state_get_note(const sgang_state* state, const void** bytes, uint64_t* size) {
  return guarded([&] {
    const std::string& note = given(state).to_load.note();
    given(bytes) = note.data();
    given(size) = note.size();
  });
}

sgang_status sgang_run_open(sgang_group* group, sgang_save_callback save, sgang_load_callback load,
                            void* user, sgang_run** run) {
  return guarded([&] {
    if (save == nullptr || load == nullptr) throw InputError("a callback is null");
    capi::Run::Program program{[=](capi::State& state) {
                                 sgang_state handle{state, &state};
                                 if (save(user, &handle) != 0)
                                   throw InputError("the program could not save its state");
                               },
                               [=](const capi::State& state) {
                                 const sgang_state handle{state};
                                 if (load(user, &handle) != 0)
                                   throw InputError("the program could not load the state");
                               }};
    sgang_run*& result = given(run);
    result = new sgang_run(given(group), std::move(program));
  });
}

sgang_status sgang_run_set(sgang_run* run, const char* key, const char* value) {
  return guarded([&] { given(run).run.set(&given(key), &given(value)); });
}
sgang_status sgang_run_join(sgang_run* run) { return between_steps(run, &capi::Run::join); }
void sgang_run_progress(const sgang_run* run, sgang_progress* progress) {
  *progress = run->run.where();
}
void sgang_run_seek(sgang_run* run, uint64_t epoch, uint64_t offset) {
  run->run.seek(epoch, offset);
}
sgang_status sgang_step_begin(sgang_run* run) { return between_steps(run, &capi::Run::begin); }

sgang_status sgang_step_reduce(sgang_run* run, sgang_sum* sum, const sgang_buffer* shared) {
  return guarded([&] {
    capi::Group& group = given(run).run.group();
    run->run.reduce(given(sum),
                    shared != nullptr ? std::optional(group.buffer(shared)) : std::nullopt);
  });
}

sgang_status sgang_step_commit(sgang_run* run, uint64_t samples, double loss, double lr) {
  return guarded([&] { given(run).run.commit(samples, loss, lr); });
}
sgang_status sgang_run_report(sgang_run* run, const char* name, double value) {
  return guarded([&] { given(run).run.report(&given(name), value); });
}
sgang_status sgang_run_finish(sgang_run* run) { return between_steps(run, &capi::Run::finish); }
void sgang_run_abandon(sgang_run* run) { run->run.conclude(); }
void sgang_run_close(sgang_run* run) { delete run; }
void sgang_request_stop() { capi::request_stop(); }

sgang_status sgang_shuffle(uint64_t seed, uint64_t epoch, uint64_t size, uint64_t first,
                           uint64_t count, uint64_t* samples) {
  return guarded([&] {
    if (size >> 62 != 0 || first > size || count > size - first)
      throw InputError("{} positions from {} do not lie among {}", count, first, size);
    if (count > 0) given(samples);
    for (uint64_t i = 0; i < count; ++i)
      samples[i] = engine::shuffled(seed, epoch, size, first + i);
  });
}
