# JAX across two nodes.
name: jax
slurm: {time: 30m}
roles:
  worker: {nodes: 2, per_node: 1, cpus: 1, gpus: 0}
framework: jax
# modules: [cuda]
# setup: source ~/venvs/jax/bin/activate
command: [python3, jax_train.py]
