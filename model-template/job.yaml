# Build the model with `sgang zoo build`, and then: sgang submit --wait job.yaml
name: own-model
roles:
  worker: {replicas: 2, cpus: 1}
train:
  model: build/model.so
  options: {width: 256}
  data: /usr/share/datasets/fashion-mnist
  epochs: 1
