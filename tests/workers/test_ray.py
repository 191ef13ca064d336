import ntpath
import os
import posixpath
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import ray
import toys
from helpers import assert_same, eventually, told
from ray.cluster_utils import Cluster

import canter
from canter.workers.ray.session import local_only


@pytest.fixture(scope="module")
def cluster():
    """Two real nodes on loopback, and a session that the user has begun."""
    with local_only():
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
        nodes.add_node(num_cpus=2)
        ray.init(nodes.address)
    yield nodes
    ray.shutdown()
    nodes.shutdown()


def test_without_a_session_canter_starts_one_and_ends_it():
    with canter.Collector(toys.Counter, num_envs=1, workers=canter.Ray(1)) as collector:
        assert collector.collect(3).reward.sum() == 6
        for home in ("HOME", "USERPROFILE"):
            assert collector.call("run", lambda env, home=home: os.environ.get(home)) == (os.environ.get(home),)
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert not ray.is_initialized()


def test_the_same_seed_gives_the_same_batches_as_local_workers_and_the_session_is_left_running(cluster):
    def batches(workers):
        with canter.Collector(toys.Recall, num_envs=4, workers=workers, seed=5) as collector:
            first = collector.collect(7)
            collector.set_policy(canter.Policy(collector.observation_space, collector.action_space))
            return [
                (b.action, b.next_obs["entities"].values, b.obs["picture"], b.extras)
                for b in (first, collector.collect(7))
            ]

    assert_same(batches(canter.Ray(2)), batches(2))
    assert ray.is_initialized()


def test_a_table_is_read_from_the_object_store_and_an_envs_error_keeps_its_type(cluster):
    def make(table):
        env = toys.Faulty("raise")
        env.table = table
        return env

    with canter.Collector(partial(make, np.ones(1 << 20)), workers=canter.Ray(1)) as collector:
        assert collector.call("run", lambda env: (env.table.sum(), env.table.flags.owndata)) == ((1 << 20, False),)
        collector.set_policy(lambda obs: [1])
        assert collector.collect(1).action.tolist() == [[1]]
        with pytest.raises(toys.Picky) as caught:
            collector.collect(9)
    assert "env 0" in told(caught)


def test_a_local_ray_looks_for_its_settings_in_canters_folder_on_any_system():
    with local_only():
        for paths in (ntpath, posixpath):
            assert Path(paths.expanduser("~"), "ray_bootstrap_config.yaml").exists()


def test_an_array_that_has_changed_in_place_is_sent_again(cluster):
    prices = np.zeros(1 << 16)
    with canter.Collector(toys.Counter, workers=canter.Ray(1)) as collector:
        for price in (1, 2):
            prices[:] = price
            collector.set_attr("prices", prices)
            assert collector.call("run", lambda env: (env.prices[-1], env.prices.flags.writeable)) == ((price, True),)


def test_an_actors_env_is_given_as_long_as_it_needs_to_close(cluster, tmp_path):
    class Saves(toys.Counter):
        def close(self):
            time.sleep(7)
            (tmp_path / "saved").touch()

    canter.Collector(Saves, workers=canter.Ray(1)).close()
    assert (tmp_path / "saved").exists()


def test_a_hung_actor_is_reported_with_where_it_is_stuck(cluster):
    with pytest.raises(canter.WorkerError, match=r"(?s)hung in env 0.*stuck_here"):
        canter.Collector(partial(toys.Faulty, "hang"), workers=canter.Ray(1), timeout=1).collect(9)


def test_cpus_that_the_cluster_lacks_give_a_message(cluster):
    with pytest.raises(canter.UsageError, match=r"need 9 CPUs.* of 4\."):
        canter.Collector(toys.Counter, num_envs=9, workers=canter.Ray(9, wait=0.5))


def test_envs_run_on_the_main_thread_where_they_can_set_signal_handlers(cluster):
    with canter.Collector(toys.Counter, workers=canter.Ray(1), timeout=30) as collector:
        assert collector.call("run", lambda env: signal.signal(signal.SIGALRM, signal.SIG_IGN)) == (signal.SIG_DFL,)


def test_the_cluster_is_shown_the_demand_that_makes_it_scale_up(cluster):
    with ThreadPoolExecutor() as thread:
        starting = thread.submit(canter.Collector, toys.Counter, workers=canter.Ray(1, cpus=3, wait=40))
        eventually(lambda: any(own["state"] == "PENDING" for own in ray.util.placement_group_table().values()))
        with local_only():  # As an autoscaler would.
            node = cluster.add_node(num_cpus=3)
    with starting.result() as collector:
        assert collector.collect(3).reward.sum() == 6
    cluster.remove_node(node)


def test_an_actor_that_ray_kills_for_memory_is_a_lost_worker(cluster, monkeypatch):
    def get(reference, real=ray.get, **options):
        monkeypatch.setattr(ray, "get", real)
        raise ray.exceptions.OutOfMemoryError("the node ran low on memory")

    with canter.Collector(toys.Counter, workers=canter.Ray(1), restarts=1) as collector:
        monkeypatch.setattr(ray, "get", get)
        with pytest.warns(RuntimeWarning, match="lost by Ray: the node ran low"):
            assert collector.collect(3).reward.sum() == 6


def test_training_survives_the_loss_of_a_node_and_goes_on_learning(cluster):
    def pull_the_plug(trainer, progress):
        if progress.rounds == 3:
            actors = [
                actor["Address"]["NodeID"]
                for actor in ray._private.state.actors().values()
                if actor["State"] == "ALIVE"
            ]
            assert len(set(actors)) == 2
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
            with local_only():
                cluster.add_node(num_cpus=2)

    with canter.Trainer("CartPole-v1", workers=canter.Ray(2, cpus=2, wait=60), restarts=2) as trainer:
        with pytest.warns(RuntimeWarning, match="lost by Ray"):
            trainer.train(70_000, pull_the_plug)
        assert trainer.evaluate(10).mean > 300
