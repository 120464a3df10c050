"""Prints the CUDA runtimes that are loaded once the real frontend has called one."""

import re
from contextlib import suppress
from pathlib import Path

from hpcopt.backend.cuda.cudnn_library import load_cudnn

cudnn = load_cudnn()
graph = cudnn.pygraph(io_data_type=cudnn.data_type.HALF, compute_data_type=cudnn.data_type.FLOAT, handle=1)
graph.sdpa(*(graph.tensor([1, 1, 128, 64]) for _ in range(3)), generate_stats=False)
with suppress(RuntimeError):  # It asks the runtime for the card, and there is none.
    graph.validate()
print(sorted(set(re.findall(r"libcudart\.so\.\d+", Path("/proc/self/maps").read_text()))))
