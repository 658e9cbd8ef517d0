/* sgang's C API: collectives that the ranks match by name, in whatever order they start them.
 *
 * Any threads may call these at once, but not during another call on the group. Those others first
 * wait for this rank's named operations. Every rank takes part in a generation's first. */
#ifndef SGANG_NAMED_H
#define SGANG_NAMED_H

#include "sgang.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(performance-enum-size): this is C */

enum {
  SGANG_NAMED_ALLREDUCE,
  /* The result is in this rank's rows of the tensor. The first ranks get the rows left over. */
  SGANG_NAMED_REDUCE_SCATTER,
  SGANG_NAMED_ALLGATHER,
  SGANG_NAMED_BROADCAST,
  SGANG_NAMED_BARRIER,
  SGANG_NAMED_ALLTOALL,
  /* Until all its ranks have started it, this one takes part in each allreduce with zeros. */
  SGANG_NAMED_JOIN
};
/* Beside SGANG_SUM, SGANG_MIN and SGANG_MAX. A product, and integers that are averaged or scaled,
 * must be in host memory. Integers are rounded toward zero. */
enum { SGANG_NAMED_PRODUCT = 3, SGANG_NAMED_AVERAGE };

/* NOLINTEND(performance-enum-size) */

typedef struct sgang_named_tensor {
  sgang_buffer values;
  const char* label; /* the framework's name for the type, which the ranks must agree on */
  const uint64_t* shape;
  uint32_t dimensions;
} sgang_named_tensor;

typedef struct sgang_named_request {
  /* Null matches by the order among those with no name, which starts again after a join. */
  const char* name;
  int32_t collective;
  int32_t reduction;
  int32_t root;        /* a rank of the group */
  uint32_t rank_count; /* 0 for all */
  const int32_t* ranks;
  double prescale;
  double postscale;
  const uint64_t* splits; /* of an alltoall: the rows for each of the ranks */
  void* stream;           /* on a GPU it follows the work that is here now */
  const sgang_named_tensor* tensors;
  uint32_t tensor_count;
} sgang_named_request;

typedef struct sgang_named sgang_named;

/* Optional. Every rank must take part in the first named operation, and this is a barrier that
 * serves as that. Unlike any other before a run, it leaves the run able to recover in place: a
 * replacement passes it without waiting. */
sgang_status sgang_named_connect(sgang_group* group);

/* Does not wait. The values must stay until it has finished, and after SGANG_BROKEN until the next
 * generation or sgang_close(). */
sgang_status sgang_named_start(sgang_group* group, const sgang_named_request* request,
                               sgang_named** operation);
/* Sets `finished` to 0 or 1, and returns the operation's error. If the ranks' requests differ, that
 * is SGANG_FAILED on each, and the group can still be used. With 0 milliseconds it only looks. */
sgang_status sgang_named_wait(sgang_group* group, sgang_named* operation, uint32_t milliseconds,
                              int32_t* finished);
/* Before sgang_close(). One that is not finished goes on. */
void sgang_named_close(sgang_named* operation);

/* Of a finished allgather or alltoall: the `count` numbers of rows that came from its ranks for a
 * tensor, and the rows themselves, which are copied. */
sgang_status sgang_named_rows(const sgang_named* operation, uint32_t tensor, uint64_t* rows,
                              uint32_t count);
sgang_status sgang_named_result(sgang_group* group, const sgang_named* operation, uint32_t tensor,
                                const sgang_buffer* into, void* stream);
/* Of a finished join: the rank that came last. */
sgang_status sgang_named_last_rank(const sgang_named* operation, int32_t* rank);

/* Operations that others wait for this rank in now fail, until they have shut down too. */
sgang_status sgang_named_shut_down(sgang_group* group);
/* Rank 0 matches all operations. At its end, this has it go on until the other ranks have closed
 * the group, or one needs it in an operation. On those it does nothing. */
sgang_status sgang_named_serve(sgang_group* group);

#ifdef __cplusplus
}
#endif

#endif
