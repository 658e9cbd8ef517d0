# An ordinary script for Hugging Face's Trainer on two nodes, which loses no step to a dead worker.
name: trainer
slurm: {time: 1h}
roles:
  worker: {nodes: 2, per_node: 1, cpus: 1, gpus: 0}
framework: pytorch
# setup: source ~/venvs/transformers/bin/activate
command:
  - python3
  - trainer_train.py
  - --model=distilbert/distilgpt2 # or a folder, where the nodes cannot reach the hub
  - --text=/usr/share/common-licenses/Apache-2.0
  - --out=finetuned
