/* Adds up the numbers below 10 * STEPS, ten in a step, on however many ranks there are. */
#include <sgang/sgang.h>
#include <stdio.h>
#include <stdlib.h>

static float total;

static int32_t save(void* user, sgang_state* state) {
  const sgang_buffer values = {user, 1, SGANG_FLOAT32, 0};
  return sgang_state_put(state, "weights/total", NULL, 0, &values);
}

static int32_t load(void* user, const sgang_state* state) {
  const float* values;
  uint64_t count;
  if (sgang_state_get(state, "weights/total", &values, &count) != SGANG_OK) return 1;
  *(float*)user = values[0];
  return 0;
}

static sgang_status checked(sgang_status status) {
  if (status == SGANG_STOPPED) exit(75);
  if (status == SGANG_DISMISSED) exit(0);
  if (status >= SGANG_BROKEN) return status;
  fprintf(stderr, "%s\n", sgang_error());
  exit(1);
}

int main(int argc, char** argv) {
  sgang_group* group;
  sgang_run* run;
  sgang_sum* sum;
  sgang_progress at;
  float part;
  const sgang_buffer buffer = {&part, 1, SGANG_FLOAT32, 0};
  uint32_t first, count;
  uint64_t ticket;

  if (argc != 2 || sgang_abi() != SGANG_ABI) return 2;
  checked(sgang_open(-1, &group));
  if (sgang_start(group, 99, &buffer, SGANG_SUM, 0, NULL, &ticket) != SGANG_BAD_INPUT ||
      sgang_start(group, SGANG_ALLREDUCE, NULL, SGANG_SUM, 0, NULL, &ticket) != SGANG_BAD_INPUT)
    return 3;
  checked(sgang_sum_open(group, 0, -1, 1, NULL, &sum));
  checked(sgang_run_open(group, save, load, &total, &run));
  checked(sgang_run_join(run));
  for (;;) {
    sgang_run_progress(run, &at);
    if (at.step >= strtoull(argv[1], NULL, 10)) {
      if (checked(sgang_run_finish(run)) == SGANG_OK) break;
      continue;
    }
    const sgang_status begun = checked(sgang_step_begin(run));
    if (begun == SGANG_BROKEN) return 1; /* There is no supervisor. */
    if (begun == SGANG_REGROUPED) continue;
    checked(sgang_sum_begin(sum, &first, &count));
    part = 0;
    for (uint64_t i = first; i < 10; i += (uint64_t)sgang_size(group))
      part += (float)(at.offset + i);
    /* A loss that only a collective has met must also lead to the next generation. */
    if (checked(sgang_start(group, SGANG_BARRIER, NULL, 0, 0, NULL, &ticket)) == SGANG_BROKEN ||
        checked(sgang_wait(group, ticket)) == SGANG_BROKEN ||
        checked(sgang_sum_add(sum, &buffer)) == SGANG_BROKEN)
      continue;
    checked(sgang_sum_next(sum));
    if (checked(sgang_step_reduce(run, sum, NULL)) == SGANG_BROKEN) continue;
    total += part;
    checked(sgang_step_commit(run, 10, total, 0));
  }
  printf("rank %d of %d: %.0f\n", sgang_rank(group), sgang_size(group), total);
  sgang_run_close(run);
  sgang_sum_close(sum);
  sgang_close(group);
  return 0;
}
