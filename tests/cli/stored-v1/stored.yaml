name: stored
roles: {worker: {replicas: 2}}
train: {data: data, hidden: 4, batch: 8, steps: 5, optimizer: {lr: 0.01}}
checkpoint: {dir: stored.ckpt}
