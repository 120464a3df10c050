"""Gives the attention graphs to the real cuDNN frontend, for a card that is only described.

With `build`, the real cuDNN also picks and compiles kernels; without, the frontend's own checks run.
"""

import json
import sys
from types import SimpleNamespace

from hpcopt.backend.cuda.cudnn_graphs import OFFSET_TABLES, TENSORS, Graph, Shape
from hpcopt.backend.cuda.cudnn_library import load_cudnn
from hpcopt.backend.ops import Heads
from hpcopt.layout.buffers import PRECISIONS

CARDS = {80: (108, 166912), 89: (142, 101376), 90: (132, 232448), 100: (148, 232448), 120: (188, 101376)}
"""Processors, and a block's most shared memory: A100, L40S, H100, B200 and RTX PRO 6000."""

builds, tried_torch = sys.argv[1] == "build", []
sys.addaudithook(lambda event, given: event == "import" and given[0] == "torch" and tried_torch.append(given))
cudnn = load_cudnn()
cudnn.get_stream = lambda handle: 0  # A handle needs a GPU.


def described(capability):
    """The form in which cuDNN takes a card for compiling ahead of time."""
    processors, shared = CARDS[capability]
    sizes = {"deviceVer": 10 * capability, "multiProcessorCount": processors, "deviceName": "described"}
    sizes |= {"maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": shared, "warpSize": 32}
    sizes |= {"maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64], "maxCtasPerSM": 32}
    sizes |= {"maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "reservedSharedMemoryPerBlock": 1024}
    sizes |= {"regsPerBlock": 65536, "maxRegistersPerSM": 65536, "l2CacheSize": 40 << 20, "driverVer": 13000}
    sizes |= {"smClockRateKHz": 1400000, "memClockRateKHz": 1600000, "memoryBusWidth": 5120}
    sizes |= {"totalGlobalMem": 80 << 30, "supportCoopLaunch": 1}
    zeros = "oversizedSharedMemoryPerBlock", "isTccDriver", "cudaDeviceId", "pciDeviceId", "smCountOrigin"
    return cudnn.create_device_properties(json.dumps(sizes | dict.fromkeys(zeros, 0)))


def frontend(capability):
    def pygraph(handle, **types):
        card = {"device_property": described(capability)} if builds else {"handle": handle}
        return cudnn.pygraph(sm_version=capability, **card, **types)

    return SimpleNamespace(**vars(cudnn) | {"pygraph": pygraph})


def check_call(graph):
    """What `run` hands to the frontend's compiled half names exactly the tensors that the graph needs."""
    compiled, sent = graph._graph._lowered_graph, []
    graph._graph._lowered_graph = SimpleNamespace(_execute_plan_at_index=lambda *given: sent.extend(given))
    graph.run({name: 256 for name in graph._uids if name in TENSORS}, 512)
    compiled._prepare_variant_pack_template()
    assert sorted(sent[0]) == compiled._get_variant_pack_uids_sorted() and sent[1] == 512


def workspace(capability, precision, heads, **sizes):
    shape, needs = Shape(PRECISIONS[precision], Heads(*heads), **sizes), [0]
    for backward in (False, True):
        graph = Graph(frontend(capability), 1, shape, dict.fromkeys((*OFFSET_TABLES, "lengths"), 0), backward)
        if builds:
            needs.append(graph.build())
            check_call(graph)
    return max(needs)


print(json.dumps([workspace(**case) for case in json.loads(sys.argv[2])]))
assert not tried_torch, "the frontend imports PyTorch"
