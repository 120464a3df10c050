"""`hpcopt doctor` on pretend GPUs, with MPICH told that each rank is a node."""

import json
import re

from tests.cuda_host import rig
from tests.strategy.test_free_running import OVER_TCP

ON_SLINGSHOT = """
import sys
from hpcopt.cli.main import main
from hpcopt.cluster import doctor, network
from hpcopt.backend.cuda.backend import CudaBackend
from hpcopt.comm.mpi import launched_as
network.fabric_needing_plugin = lambda: "Slingshot"
start = CudaBackend.__init__
CudaBackend.__init__ = lambda self, _: start(self, launched_as()[0])  # The nodes share one machine's cards.
sys.exit(main(sys.argv[1:]))
"""


def test_nccl_is_measured_between_nodes_and_its_missing_plugin_named(tmp_path):
    words = ("-c", ON_SLINGSHOT, "doctor", "--json", "--dir", tmp_path)
    report = rig.python(*words, ranks=3, env=rig.environment(gpus=3) | OVER_TCP, stream="stdout")
    [found] = (found for found in json.loads(report)["findings"] if found["check"] == "network")
    assert re.search(r"MPI moves [\d.]+ GB/s.*NCCL [\d.]+ GB/s.*has Slingshot", found["text"])
    assert found["level"] == "warning" and "aws-ofi-nccl" in found["remedy"]
