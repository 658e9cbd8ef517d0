# An MPI program in C++, built in the allocation and run on two nodes.
name: mpi
slurm: {time: 30m}
roles:
  worker: {nodes: 2, per_node: 2}
framework: mpi
# modules: [openmpi]
setup: mpicxx -o mpi_sum mpi_sum.cpp
command: [./mpi_sum]
