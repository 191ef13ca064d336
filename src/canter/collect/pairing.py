"""The request that has a worker's envs play paired episodes. A worker never imports `train`."""

from canter.envs.pairing import Pairing
from canter.envs.single_agent import GymnasiumBatch
from canter.workers.worker import Worker


def pair_episodes(worker: Worker, pairing: Pairing) -> None:
    assert isinstance(worker.env_batch, GymnasiumBatch)
    worker.env_batch.pair(pairing)
