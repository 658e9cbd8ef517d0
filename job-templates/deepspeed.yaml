# DeepSpeed with ZeRO stage 1 on two nodes.
name: deepspeed
slurm: {time: 30m}
roles:
  worker: {nodes: 2, per_node: 1, cpus: 1, gpus: 0}
# modules: [cuda]
# setup: source ~/venvs/deepspeed/bin/activate
# sgang starts the ranks in place of the launcher, so there is no host file and no ssh.
command: [deepspeed, deepspeed_train.py]
