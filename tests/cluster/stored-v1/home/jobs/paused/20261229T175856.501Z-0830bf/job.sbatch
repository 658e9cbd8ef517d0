#!/bin/bash
#SBATCH --job-name=paused
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --no-kill
#SBATCH --open-mode=append
#SBATCH --no-requeue
#SBATCH --output=/tmp/stored/home/jobs/paused/20261229T175856.501Z-0830bf/slurm.out

exec /usr/bin/sgang batch "$@" <<'SGANG_JOB'
{"version":1,"id":"paused/20261229T175856.501Z-0830bf","resume":false,"fresh":false,"directory":"/tmp/stored/first","array_index":null,"joining_jobs":null,"poll":40,"job":{"name":"paused","slurm":{"no-requeue":true,"output":"/tmp/stored/home/jobs/paused/20261229T175856.501Z-0830bf/slurm.out"},"gpu_request":"auto","roles":{"worker":{"replicas":1,"cpus":1,"gpus":0}},"checkpoint":{"dir":"/tmp/stored/home/checkpoints/paused"},"command":"echo ran >> \"$SGANG_CHECKPOINT_DIR/model\"; [ \"$(wc -l < \"$SGANG_CHECKPOINT_DIR/model\")\" -gt 1 ] || exit 75","launch":"per-rank","teardown_timeout":"10m","workdir":"/tmp/stored/first","fabric":"auto","success":"all","restart":{"policy":"on-failure","max":3,"requeue":1,"signal":"TERM","grace":"1m","requeue_on_exit":[75],"silence":"20s","stall":"1h"}},"stage":"/tmp/stored/home/jobs/paused/20261229T175856.501Z-0830bf"}
SGANG_JOB
