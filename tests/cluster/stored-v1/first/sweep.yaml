name: sweep
slurm: {array: 0-1}
command: [bash, train.sh]
