# Fine-tunes a Hugging Face language model on a text file, on one or two workers.
name: pytorch-finetune
slurm: {time: 1h}
roles:
  worker: {replicas: {min: 1, max: 2}, cpus: 1, gpus: 0}
# setup: source ~/venvs/transformers/bin/activate
command:
  - python3
  - pytorch_finetune_train.py
  - --model=distilbert/distilgpt2 # or a folder, where the nodes cannot reach the hub
  - --text=/usr/share/common-licenses/Apache-2.0
  - --out=finetuned
checkpoint: {dir: checkpoints/pytorch-finetune, every: 10m, keep: 2}
