# TensorFlow with a chief, workers, a parameter server and an evaluator.
name: tensorflow
slurm: {time: 30m}
roles:
  chief: {}
  evaluator: {}
  worker: {nodes: 2}
  ps: {cpus: 2}
framework: tensorflow
# modules: [cuda]
# setup: source ~/venvs/tensorflow/bin/activate
# The job ends when the chief does.
command: [python3, tensorflow_train.py]
