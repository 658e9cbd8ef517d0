#!/bin/bash
# Your own batch script and plain srun, where the site has the plugin.
#SBATCH --job-name=sbatch-plugin
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=30
#SBATCH --sgang-framework=pytorch

srun python3 pytorch_train.py
