#!/bin/bash
#SBATCH --job-name=model
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=/tmp/stored/home/jobs/model/20261229T175853.282Z-005e11/slurm.out

exec /usr/bin/sgang batch "$@" <<'SGANG_JOB'
{"version":1,"id":"model/20261229T175853.282Z-005e11","resume":false,"fresh":false,"directory":"/tmp/stored/first","array_index":null,"joining_jobs":null,"poll":40,"job":{"name":"model","slurm":{"output":"/tmp/stored/home/jobs/model/20261229T175853.282Z-005e11/slurm.out"},"gpu_request":"auto","roles":{"worker":{"replicas":1,"cpus":1,"gpus":0}},"train":{"model":"mlp","hidden":[4],"classes":10,"data":"/tmp/stored/first/data","steps":5,"batch":8,"optimizer":{"type":"adam","lr":0.01,"beta1":0.9,"beta2":0.999,"eps":1e-08,"weight_decay":0.0},"schedule":{"type":"constant","warmup":0},"precision":"fp32","strategy":"allreduce","seed":1,"reproducible":false},"checkpoint":{"dir":"/tmp/stored/home/checkpoints/model","every":"10m","keep":3},"launch":"per-rank","teardown_timeout":"10m","workdir":"/tmp/stored/first","fabric":"auto","success":"all","restart":{"policy":"on-failure","max":3,"signal":"TERM","grace":"1m","silence":"20s","stall":"1h"}},"stage":"/tmp/stored/home/jobs/model/20261229T175853.282Z-005e11"}
SGANG_JOB
