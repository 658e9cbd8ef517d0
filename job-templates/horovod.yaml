# Horovod with PyTorch on two nodes.
name: horovod
slurm: {time: 30m}
# modules: [cuda]
# setup: source ~/venvs/horovod/bin/activate
# The hosts give the shape of the allocation. Slurm chooses the nodes.
command: horovodrun -np 2 -H a:1,b:1 python3 horovod_train.py
