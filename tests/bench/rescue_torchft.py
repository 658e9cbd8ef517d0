"""One torchft replica, with the model, the data and the output of pytorch_elastic.py.

rescue_torchft.py INDEX LIGHTHOUSE
"""

import itertools
import sys
import time
from datetime import timedelta

import torch
import torchft  # type: ignore[import-not-found]
from bench.rescue_common import pin
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

index, lighthouse = int(sys.argv[1]), sys.argv[2]
pin(index)
torch.manual_seed(1)
model = nn.Sequential(nn.Linear(784, 500), nn.ReLU(), nn.Linear(500, 10))
optimizer = torch.optim.Adam(model.parameters(), fused=True)
samples = TensorDataset(torch.rand(12800, 784), torch.randint(10, (12800,)))


def load(state: list[object]) -> None:
    model.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])


store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=5)),
    load_state_dict=load,
    state_dict=lambda: [model.state_dict(), optimizer.state_dict()],
    min_replica_size=1,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=store.port,
    lighthouse_addr=lighthouse,
    replica_id=f"replica_{index}",
    hostname="127.0.0.1",
    heartbeat_interval=timedelta(milliseconds=20),
    init_sync=False,
)
# torchft's DistributedDataParallel fails an assertion when a peer dies during the sum.
parameters = list(model.parameters())
gradients = torch.zeros(sum(parameter.numel() for parameter in parameters))
parts = gradients.split([parameter.numel() for parameter in parameters])
for parameter, part in zip(parameters, parts, strict=True):
    parameter.grad = part.view_as(parameter)
committing = torchft.Optimizer(manager, optimizer)
loader = DataLoader(samples, 64, shuffle=True)
ranks = 0
for inputs, labels in itertools.chain.from_iterable(itertools.repeat(loader)):
    before = manager.current_step()
    committing.zero_grad(set_to_none=False)
    nn.functional.cross_entropy(model(inputs), labels).backward()
    manager.allreduce(gradients).wait()
    committing.step()
    if manager.current_step() > before and ranks != (ranks := manager.num_participants()):
        print(f"stepped on {ranks} at {time.time()}", flush=True)
