// The peer in `./dev bench allreduce`.

#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include "../comm/timing.h"

int main() {
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  sgang::test::time_every_size(rank, [](float* values, size_t count) {
    MPI_Allreduce(MPI_IN_PLACE, values, static_cast<int>(count), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  });
  MPI_Finalize();
}
