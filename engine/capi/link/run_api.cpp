// The edge for runs and their state.

#include <algorithm>

#include "engine/capi/link/edge.h"
#include "engine/capi/link/run_signals.h"
#include "engine/capi/run.h"
#include "engine/checkpoint/frozen.h"
#include "engine/data/order.h"

using namespace sgang;
using namespace sgang::capi::edge;

struct sgang_state {
  const capi::State& to_load;
  capi::State* to_save = nullptr;
};
struct sgang_run {
  sgang_run(capi::Group& group, capi::Run::Program program)
      : run(group, config, std::move(program)) {}
  engine::Config config;
  // Before `run`, whose end may still write a checkpoint.
  std::optional<capi::RunSignals> signals;
  capi::Run run;
};

namespace {

// The supervisor is told of what no restart would cure.
sgang_status between_steps(sgang_run* run, sgang_status (capi::Run::*work)()) {
  const sgang_status status = guarded([&] { return (given(run).run.*work)(); });
  if (status == SGANG_BAD_INPUT) sgang_run_fail(run, last_error.c_str());
  return status;
}

capi::State& to_save(sgang_state* state) { return given(given(state).to_save); }

}  // namespace

sgang_status sgang_state_put(sgang_state* state, const char* name, const uint64_t* shape,
                             uint32_t dimensions, const sgang_buffer* values) {
  return guarded([&] {
    if (dimensions > 0) given(shape);
    to_save(state).put({&given(name), {shape, shape + dimensions}}, values);
  });
}

sgang_status sgang_state_put_frozen(sgang_state* state, const char* name, const char* type,
                                    const uint64_t* shape, uint32_t dimensions,
                                    const sgang_buffer* content) {
  return guarded([&] {
    if (dimensions > 0) given(shape);
    to_save(state).put_frozen({&given(name), {shape, shape + dimensions}}, &given(type), content);
  });
}

sgang_status sgang_state_put_alias(sgang_state* state, const char* name, const char* first) {
  return guarded([&] { to_save(state).put_alias(&given(name), &given(first)); });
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

sgang_status sgang_state_get_frozen(const sgang_state* state, const char* name, const void** bytes,
                                    uint64_t* size) {
  return guarded([&] {
    if (given(state).to_save != nullptr)
      throw InputError("a state that is being saved has nothing to load");
    const std::span<const char> found = state->to_load.frozen(&given(name));
    given(bytes) = found.data();
    given(size) = found.size();
  });
}

sgang_status sgang_fingerprint(const void* bytes, uint64_t size, char* text) {
  return guarded([&] {
    const char* const first = size == 0 ? "" : &given(static_cast<const char*>(bytes));
    *std::ranges::copy(checkpoint::fingerprint({first, size}), &given(text)).out = '\0';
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
sgang_status sgang_run_get(sgang_run* run, const char* key, const char** value) {
  return guarded([&] { given(value) = given(run).run.get(&given(key)).c_str(); });
}
sgang_status sgang_run_join(sgang_run* run) {
  if (run != nullptr && !run->signals && !run->config.checkpoint.dir.empty())
    run->signals.emplace(run->run.group().recovers_in_place());
  return between_steps(run, &capi::Run::join);
}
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
sgang_status sgang_run_pause(sgang_run* run, int32_t in_step, uint64_t samples) {
  return guarded([&] { given(run).run.pause(in_step != 0, samples); });
}
void sgang_run_unpause(sgang_run* run) {
  if (run != nullptr) run->run.unpause();
}
sgang_status sgang_run_complete(sgang_run* run) { return between_steps(run, &capi::Run::complete); }

void sgang_run_fail(sgang_run* run, const char* reason) {
  if (run == nullptr) return;
  // sgang_error() goes on telling of the failure itself.
  const std::string cause = last_error;
  guarded([&] {
    run->run.fail(reason != nullptr && *reason != 0 ? reason : "the program has failed");
  });
  last_error = cause;
}

sgang_status sgang_run_report(sgang_run* run, const char* name, double value) {
  return guarded([&] { given(run).run.report(&given(name), value); });
}
sgang_status sgang_run_finish(sgang_run* run) {
  const sgang_status status = between_steps(run, &capi::Run::finish);
  if (status == SGANG_OK) run->signals.reset();
  return status;
}
void sgang_run_abandon(sgang_run* run) {
  run->run.conclude();
  run->signals.reset();
}
void sgang_run_close(sgang_run* run) { delete run; }
void sgang_request_stop() {
  capi::Run::note_stop();
  capi::request_stop();
}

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
