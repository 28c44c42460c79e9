"""CPU time of a training step on the real programs. It also runs at earlier commits."""

import time

from benchmarks.common import TPUGRAPHS, show
from runkit.distributed.devices import data_mesh
from runkit.training.step import Schedule, compiled_step, initial_state
from tpu_perf.api import LoopSettings, ModelSettings
from tpu_perf.data.prepared import prepare
from tpu_perf.jobs.training.batches import Batches
from tpu_perf.jobs.training.objective import batch_loss
from tpu_perf.model.network import Network, trainable

STEPS = 100


def main():
    files = sorted(TPUGRAPHS.glob("programs/npz/layout/xla/default/train/*.npz"))
    graphs, _ = prepare("layout:xla:default", "train", files)
    grouped = {"network": "groups", "candidate_frequency": True}
    network = Network(
        "layout", ModelSettings(**grouped if hasattr(ModelSettings, "network") else {})
    )
    for configs in (256, 1024):
        batches = Batches(graphs, network, size=4, length=configs, reuse=4, seed=0)
        step = compiled_step(batch_loss(network, "listmle"), None, LoopSettings(), data_mesh())
        state = initial_state(trainable(network.initial_params), LoopSettings())
        for _ in ("compiling", "timed"):
            cpu, wall = time.process_time(), time.perf_counter()
            for number in range(STEPS):
                state, loss = step(state, batches(number), Schedule())
            loss.block_until_ready()
        cpu, wall = (time.process_time() - cpu) / STEPS, (time.perf_counter() - wall) / STEPS
        show("step", graphs=4, configs=configs, cpu_seconds=cpu, seconds=wall)


if __name__ == "__main__":
    main()
