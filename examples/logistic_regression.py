"""Logistic regression on every rank's own data: mpirun -n 4 python examples/logistic_regression.py [STRATEGY]"""

import sys

import numpy as np
from mpi4py import MPI

import hpcopt

comm = MPI.COMM_WORLD
truth = np.random.default_rng(0).normal(size=20)
random = np.random.default_rng(1 + comm.rank)


def batch(size):
    x = random.normal(size=(size, 20))
    return x, x @ truth > 1


weights, bias = np.zeros(20), np.zeros(1)
groups = [{"parameters": [weights]}, {"parameters": [bias], "weight_decay": 0.0}]
strategy = sys.argv[1] if sys.argv[1:] else "easgd"

with hpcopt.Optimizer(groups, comm, learning_rate=0.1, strategy=strategy) as optimizer:
    for step in range(300):
        x, y = batch(32)
        error = 1 / (1 + np.exp(-(x @ weights + bias))) - y
        optimizer.configure(learning_rate=0.1 * (1 - step / 300))
        optimizer.step([x.T @ error / len(x), error.mean(keepdims=True)])
    optimizer.average()

x, y = batch(2000)
if comm.rank == 0:
    print(f"accuracy {np.mean((x @ weights + bias > 0) == y):.3f}")
