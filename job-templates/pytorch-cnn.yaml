# A small PyTorch CNN that survives dead workers, on one to four of them.
name: pytorch-cnn
slurm: {time: 30m}
roles:
  worker: {replicas: {min: 1, max: 4}, cpus: 1, gpus: 0}
# setup: source ~/venvs/pytorch/bin/activate
command: [python3, pytorch_cnn_train.py, /usr/share/datasets/fashion-mnist]
checkpoint: {dir: checkpoints/pytorch-cnn, every: 200}
# reproducible: true
