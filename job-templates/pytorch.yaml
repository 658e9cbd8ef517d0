# PyTorch DDP on two nodes, which loses no step to a dead worker or a preemption.
name: pytorch
slurm: {time: 30m}
roles:
  worker: {nodes: 2, per_node: 1, cpus: 1, gpus: 0}
framework: pytorch
# modules: [cuda]
# setup: source ~/venvs/pytorch/bin/activate
command: [python3, pytorch_train.py]
