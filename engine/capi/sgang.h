/* sgang's C API: collectives, steps that survive a dead rank, and checkpoints. See c-api.md.
 *
 * Within one SGANG_ABI, functions and constants are only added, and no structure changes. */
#ifndef SGANG_SGANG_H
#define SGANG_SGANG_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SGANG_ABI 1

/* NOLINTBEGIN(performance-enum-size): this is C */

/* What every function that can fail returns. Errors are negative, and sgang_error() says more. */
typedef enum sgang_status {
  SGANG_OK = 0,
  SGANG_REGROUPED = 1,  /* this is a new generation: rank, size and progress may have changed */
  SGANG_STOPPED = 2,    /* the job was told to stop, and has saved: exit with 75 */
  SGANG_DISMISSED = 3,  /* the job goes on without this rank: exit with 0 */
  SGANG_BROKEN = -1,    /* a rank was lost */
  SGANG_BAD_INPUT = -2, /* trying again would fail the same way */
  SGANG_FAILED = -3
} sgang_status;

enum {
  SGANG_BYTE,
  SGANG_INT32,
  SGANG_INT64,
  SGANG_FLOAT16,
  SGANG_BFLOAT16,
  SGANG_FLOAT32,
  SGANG_FLOAT64
};
enum { SGANG_SUM, SGANG_MIN, SGANG_MAX };
enum {
  SGANG_ALLREDUCE,
  SGANG_REDUCE_SCATTER,
  SGANG_ALLGATHER,
  SGANG_BROADCAST,
  SGANG_BARRIER,
  SGANG_SEND,
  SGANG_RECEIVE
};

/* NOLINTEND(performance-enum-size) */

/* The caller's memory, which is used in place. */
typedef struct sgang_buffer {
  void* data;
  uint64_t count;
  int32_t type;
  int32_t on_gpu;
} sgang_buffer;

/* The library's SGANG_ABI. */
int32_t sgang_abi(void);
/* The cause of this thread's last error. */
const char* sgang_error(void);

/* ---- The group: this process and the job's other ranks. One thread at a time may use it. ---- */

typedef struct sgang_group sgang_group;

/* Waits for the others. `gpu` is the CUDA device that buffers may be on, or -1. Call it once in a
 * process. Started by nothing that it knows, the process is a group of one. */
sgang_status sgang_open(int32_t gpu, sgang_group** group);
/* After its sums and its run. A rank in a job calls it last, since its silence means a fault. */
void sgang_close(sgang_group* group);

int32_t sgang_rank(const sgang_group* group);
int32_t sgang_size(const sgang_group* group);
uint64_t sgang_generation(const sgang_group* group);
/* Whether a supervisor replaces lost ranks while the others go on, in the present run or in one
 * that is joined now. Only a process's first run can be so, and only if no collective came before
 * it. */
int32_t sgang_supervised(const sgang_group* group);
/* Before sgang_run_join(), on every rank: a replacement could not reach the run by itself, as when
 * another library has connected the ranks. A death then restarts them all. `cause` is for the log.
 */
void sgang_require_restart(sgang_group* group, const char* cause);

/* Every rank starts the same collectives in the same order. `peer` is the root of a broadcast, or
 * the other end. On a GPU it follows the work in `stream`. After SGANG_BROKEN the buffer must stay
 * until the next generation, or sgang_close(). */
sgang_status sgang_start(sgang_group* group, int32_t verb, const sgang_buffer* buffer,
                         int32_t reduction, int32_t peer, void* stream, uint64_t* ticket);
sgang_status sgang_wait(sgang_group* group, uint64_t ticket);

/* ---- A sum of many buffers over the ranks, which travels while the rest are computed. ---- */

typedef struct sgang_sum sgang_sum;

/* With `shards` of 0, each rank has one term: its buffers are multiplied by `scale`, and reals
 * travel as `wire`, which is SGANG_FLOAT16, SGANG_BFLOAT16, or -1 for as they are. Otherwise there
 * are so many terms, added in float32 in a fixed order, however many ranks there are. */
sgang_status sgang_sum_open(sgang_group* group, uint32_t shards, int32_t wire, double scale,
                            void* stream, sgang_sum** sum);
/* The buffers of an unfinished sum must stay until the next generation, or sgang_close(). */
void sgang_sum_close(sgang_sum* sum);
/* Gives the terms that this rank computes. Each is the same sgang_sum_add() calls, and then
 * sgang_sum_next(). */
sgang_status sgang_sum_begin(sgang_sum* sum, uint32_t* first, uint32_t* count);
sgang_status sgang_sum_add(sgang_sum* sum, const sgang_buffer* buffer);
sgang_status sgang_sum_next(sgang_sum* sum);
/* Leaves the result in the buffers of this rank's last term. */
sgang_status sgang_sum_finish(sgang_sum* sum);

/* ---- State: what a checkpoint holds, and a newcomer is given. ---- */

typedef struct sgang_state sgang_state;

/* Names a tensor of float32, float16 or bfloat16, which must last until the call that made the
 * callback returns. An export holds those named "weights/...". */
sgang_status sgang_state_put(sgang_state* state, const char* name, const uint64_t* shape,
                             uint32_t dimensions, const sgang_buffer* values);
/* The same for a tensor that seldom changes, or is of another type. Rank 0's bytes are stored as
 * they are, and only when they are new. `type` is safetensors' name, such as "BF16" or "I64"; with
 * any other name the tensor cannot be exported. */
sgang_status sgang_state_put_frozen(sgang_state* state, const char* name, const char* type,
                                    const uint64_t* shape, uint32_t dimensions,
                                    const sgang_buffer* content);
/* Another name in an export, for a weight that has been put as `first`. */
sgang_status sgang_state_put_alias(sgang_state* state, const char* name, const char* first);
/* Any bytes, for what is not a tensor. They are copied. A checkpoint has rank 0's. */
sgang_status sgang_state_put_note(sgang_state* state, const void* bytes, uint64_t size);
/* The values are on the host, and last until the callback returns. */
sgang_status sgang_state_get(const sgang_state* state, const char* name, const float** values,
                             uint64_t* count);
sgang_status sgang_state_get_frozen(const sgang_state* state, const char* name, const void** bytes,
                                    uint64_t* size);
sgang_status sgang_state_get_note(const sgang_state* state, const void** bytes, uint64_t* size);
/* What a checkpoint knows a frozen tensor's content by: writes 32 digits and a null to `text`. */
sgang_status sgang_fingerprint(const void* bytes, uint64_t size, char* text);

/* They return 0, or anything else to fail. They are called only from sgang_run_join(),
 * sgang_step_begin(), sgang_run_pause(), sgang_run_complete() and sgang_run_finish(), on the
 * caller's thread. */
typedef int32_t (*sgang_save_callback)(void* user, sgang_state* state);
typedef int32_t (*sgang_load_callback)(void* user, const sgang_state* state);

/* ---- A run: steps as transactions, over state that is the same on every rank. ---- */

typedef struct sgang_run sgang_run;

typedef struct sgang_progress {
  uint64_t step;
  uint64_t epoch;
  uint64_t offset;    /* samples of this epoch already used */
  uint32_t shards;    /* for sgang_sum_open(): 0 unless the job is reproducible */
  uint32_t went_back; /* no rank had any state when this generation began */
} sgang_progress;

sgang_status sgang_run_open(sgang_group* group, sgang_save_callback save, sgang_load_callback load,
                            void* user, sgang_run** run);
/* Before sgang_run_join(). "checkpoint.dir", "checkpoint.every" (steps) and "shards" apply where
 * no job file gives them. A change in a "setting.NAME" stops a resume. A "file.NAME" is written
 * beside an export. With "program_checks_shapes" at "1", a checkpoint goes to the load callback
 * even if its weights have other names or shapes than the program's. */
sgang_status sgang_run_set(sgang_run* run, const char* key, const char* value);
/* "accept_changes" is "1" under --resume and outside a job, or else "0". "checkpoint.dir" may be
 * "". "incarnation" counts the starts in that directory, once joined. In the load callback,
 * "source" is "checkpoint" or "peer", and "stored.NAME" is the checkpoint's "setting.NAME", or "".
 * The value lasts until the next call. */
sgang_status sgang_run_get(sgang_run* run, const char* key, const char** value);
/* Once. Takes the state of the other ranks, the newest checkpoint, or else rank 0. A checkpoint is
 * loaded before its directory is claimed, and a newer one after that if one has appeared. */
sgang_status sgang_run_join(sgang_run* run);
void sgang_run_progress(const sgang_run* run, sgang_progress* progress);
/* Moves the position in the data, as at the end of an epoch. */
void sgang_run_seek(sgang_run* run, uint64_t epoch, uint64_t offset);

/* Does what is due between steps: recovers, lets ranks in or out, saves, or stops. After
 * SGANG_REGROUPED, look at the progress and call it again. */
sgang_status sgang_step_begin(sgang_run* run);
/* In place of sgang_sum_finish(). `shared` may be null, or becomes rank 0's on every rank. After
 * SGANG_BROKEN, here or from the sum, leave the state as it was and begin again. A step may reduce
 * several sums, one after another. */
sgang_status sgang_step_reduce(sgang_run* run, sgang_sum* sum, const sgang_buffer* shared);
/* After the step's last reduce has succeeded; the caller applies the update before this, or before
 * it next begins or pauses. It needs no other rank. `samples` are those of all ranks. A `loss` that
 * is not finite holds checkpoints back until one is. */
sgang_status sgang_step_commit(sgang_run* run, uint64_t samples, double loss, double lr);

/* The program may now be away for long, as in an evaluation. It needs no other rank. Rank 0 copies
 * the whole state, and a thread saves that copy if a stop comes, if a checkpoint is due and a
 * second has passed, or if the run is closed or abandoned. The next commit, generation, stop or
 * finish ends the pause. With `in_step` it comes between reduce and commit, and the checkpoint has
 * the progress that a commit of `samples` would give. */
sgang_status sgang_run_pause(sgang_run* run, int32_t in_step, uint64_t samples);
/* Ends the pause: drops the copy, or waits for a write that has begun. */
void sgang_run_unpause(sgang_run* run);
/* A collective, after a resume from a pause `in_step`. Rank 0 has run the rest of that step, and
 * every rank takes its state. After SGANG_REGROUPED all have the most advanced survivor's. */
sgang_status sgang_run_complete(sgang_run* run);

/* A figure for TensorBoard. `sgang get` shows "accuracy" and "total_steps". */
sgang_status sgang_run_report(sgang_run* run, const char* name, double value);
/* Returns once the last checkpoint is published. After SGANG_REGROUPED, call it again. */
sgang_status sgang_run_finish(sgang_run* run);
/* In place of that, tells the supervisor that this rank is done, and saves only a pause's copy.
 * A job whose last step is then unsaved has failed. */
void sgang_run_abandon(sgang_run* run);
/* No restart would help: when this rank exits with a failure, the job fails with the first reason
 * that it gave. It needs no other rank, and may be called from a callback. Between reduce and
 * commit it first waits a while for the others to fail too, if a checkpoint needs them. */
void sgang_run_fail(sgang_run* run, const char* reason);
/* Saves a pause's copy, and waits for a checkpoint that is being written. */
void sgang_run_close(sgang_run* run);

/* Has the ranks agree on a step, save, and get SGANG_STOPPED. Safe in a signal handler. */
void sgang_request_stop(void);
/* Has the ranks agree on a step, save, and go on. Safe in a signal handler. */
void sgang_request_save(void);
/* For a process that serves a rank, such as a loader's worker, and must live while the rank saves.
 * From here on it takes SIGTERM only from `parent` and itself, and SIGUSR1 does not end it. A
 * program that it executes inherits none of this. */
void sgang_shield(int32_t parent);

/* Writes the samples at `count` positions from `first` in the engine's shuffle of an epoch. */
sgang_status sgang_shuffle(uint64_t seed, uint64_t epoch, uint64_t size, uint64_t first,
                           uint64_t count, uint64_t* samples);

#ifdef __cplusplus
}
#endif

#endif
