# The built-in engine: a small BERT from plain text, with its optimizer shared out by ZeRO.
# Put your own text in place of the licence that every Debian machine has.
name: bert
slurm: {time: 30m}
roles:
  worker: {nodes: 2, per_node: 1, cpus: 1, memory: 1Gi}
train:
  model: bert
  bert: {layers: 2, heads: 4, hidden: 128, feed_forward: 256, sequence: 64}
  data: /usr/share/common-licenses/GPL-3
  steps: 200
  batch: 16
  optimizer: {type: adamw, lr: 0.001}
  schedule: {type: linear, warmup: 20}
  clip: 1
  strategy: zero2
checkpoint: {every: 100}
