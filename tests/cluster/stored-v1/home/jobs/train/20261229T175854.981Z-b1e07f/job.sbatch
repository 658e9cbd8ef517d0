#!/bin/bash
#SBATCH --job-name=train
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=/tmp/stored/home/jobs/train/20261229T175854.981Z-b1e07f/slurm.out

exec /usr/bin/sgang batch "$@" <<'SGANG_JOB'
{"version":1,"id":"train/20261229T175854.981Z-b1e07f","resume":false,"fresh":false,"directory":"/tmp/stored/first","array_index":null,"joining_jobs":null,"poll":40,"job":{"name":"train","slurm":{"output":"/tmp/stored/home/jobs/train/20261229T175854.981Z-b1e07f/slurm.out"},"gpu_request":"auto","roles":{"worker":{"replicas":1,"cpus":1,"gpus":0}},"checkpoint":{"dir":"/tmp/stored/home/checkpoints/train"},"command":["bash","train.sh"],"launch":"per-rank","teardown_timeout":"10m","workdir":"/tmp/stored/first","fabric":"auto","success":"all","restart":{"policy":"on-failure","max":3,"signal":"TERM","grace":"1m","silence":"20s","stall":"1h"}},"stage":"/tmp/stored/home/jobs/train/20261229T175854.981Z-b1e07f"}
SGANG_JOB
