#!/bin/bash
# Your own batch script, with `sgang run` where it had srun.
#SBATCH --job-name=sbatch-run
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=30

sgang run --framework pytorch python3 pytorch_train.py
