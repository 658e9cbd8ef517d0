# The built-in engine: a 784-500-10 network on Fashion-MNIST, on four ranks over two nodes.
# The data is where Debian's package dataset-fashion-mnist puts it.
name: fashion-mnist
slurm: {time: 30m}
roles:
  worker: {nodes: 2, per_node: 2, cpus: 1, memory: 512Mi}
train:
  model: mlp
  data: /usr/share/datasets/fashion-mnist
  epochs: 10
  batch: 256
  optimizer: {type: adam, lr: 0.001}
checkpoint: {every: 500, keep: 3}
