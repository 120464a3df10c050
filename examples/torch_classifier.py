"""A small CNN on every rank's own pictures: mpirun -n 4 python -m mpi4py examples/torch_classifier.py [STRATEGY]"""

import sys

import torch
from mpi4py import MPI
from torch import nn

from hpcopt.torch import Replicas

comm = MPI.COMM_WORLD
torch.set_num_threads(1)
torch.manual_seed(0)
patterns = torch.randn(10, 1, 8, 8)
torch.manual_seed(1 + comm.rank)


def batch(size):
    labels = torch.randint(10, (size,))
    return patterns[labels] + torch.randn(size, 1, 8, 8), labels


model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
strategy = sys.argv[1] if sys.argv[1:] else "easgd"

with Replicas(model, optimizer, comm, strategy=strategy, max_grad_norm=1.0) as replicas:
    for _ in range(200):
        pictures, labels = batch(32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pictures), labels).backward()
        replicas.step()  # In place of optimizer.step().
        scheduler.step()
    replicas.average()

pictures, labels = batch(2000)
if comm.rank == 0:
    print(f"accuracy {(model.eval()(pictures).argmax(1) == labels).float().mean():.3f}")
