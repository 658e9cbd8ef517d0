# PyTorch Lightning with DDP on two nodes, which loses no step to a dead worker.
name: lightning
slurm: {time: 30m}
roles:
  worker: {nodes: 2, per_node: 1, cpus: 1, gpus: 0}
framework: lightning
# modules: [cuda]
# setup: source ~/venvs/lightning/bin/activate
command: [python3, lightning_train.py]
