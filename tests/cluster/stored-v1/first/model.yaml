name: model
train: {data: data, hidden: 4, steps: 5, batch: 8, optimizer: {lr: 0.01}}
