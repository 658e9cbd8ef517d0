"""Fits a line with JAX, averaging the gradient over the processes."""

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather


def loss(slope: jax.Array, x: jax.Array) -> jax.Array:
    return ((slope * x - 3 * x) ** 2).mean()


def main() -> None:
    jax.distributed.initialize()
    rank, size = jax.process_index(), jax.process_count()
    total = process_allgather(np.array(rank + 1)).sum()
    print(f"rank {rank} of {size}: the ranks add up to {total}")

    gradient = jax.jit(jax.grad(loss))
    random = np.random.default_rng(rank)
    slope = 0.0
    for _ in range(100):
        slope -= 0.1 * process_allgather(np.array(gradient(slope, random.normal(size=32)))).mean()
    if rank == 0:
        print(f"slope {slope:.2f}")


if __name__ == "__main__":
    main()
