"""Policies as ONNX files, and `act_batch`."""

import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import toys
from attention import Attention, FindTheMarked
from gymnasium import spaces

import canter
from canter.cli.main import main
from canter.data.layout import Dense, Graphs
from canter.data.ragged import tree_leaves
from canter.nets.model import Model

SETS = spaces.Sequence(spaces.Dict({"kind": spaces.Discrete(3), "at": spaces.Box(-1, 1, (2,))}), stack=True)
DENSE = spaces.Dict(
    {
        "time": spaces.Box(1e9, 1e9 + 3, (2,), np.float64),
        "state": spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[-1, 4]), spaces.MultiBinary(2)]),
        "bytes": spaces.Box(0, 9, (3,), np.uint8),
    }
)
CHOICE, BOX = spaces.Discrete(5, start=-1), spaces.Box(np.float32([-1, 2]), np.float32([0, 9]))
MIXED = spaces.Dict({"a": spaces.MultiDiscrete([2, 4]), "b": spaces.MultiBinary(2), "c": spaces.Box(0, 4, (2,), int)})
ALGORITHMS = {"stochastic": CHOICE, "greedy": CHOICE, "squashed": BOX, "deterministic": BOX}
NETWORKS = {
    "dense": (DENSE, {"layer_norm": True, "activation": "gelu"}),
    "image": (spaces.Box(0, 255, (13, 14, 2), np.uint8), {"activation": "relu"}),
    "sets": (spaces.Dict({"units": SETS, "x": spaces.Box(-1, 1, (2,))}), {"attention": 1, "activation": "elu"}),
    "graph": (spaces.Graph(spaces.Box(-1, 1, (2,)), spaces.Discrete(3)), {"graph_layers": 2}),
}
CASES = {
    **{
        f"{name}-{kind}": (space, action, kind, network, False)
        for name, (space, network) in NETWORKS.items()
        for kind, action in ALGORITHMS.items()
    },
    **{f"masked-{kind}": (DENSE, CHOICE, kind, {}, True) for kind in ("stochastic", "greedy")},
    **{f"pointer-{kind}": (SETS, CHOICE, kind, {"pointer": "obs"}, False) for kind in ("stochastic", "greedy")},
    "recurrent": (DENSE, MIXED, "stochastic", {"memory": 8, "layer_norm": True}, False),
    "recurrent-masked": (spaces.Dict({"state": BOX}), MIXED["a"], "stochastic", {"memory": 8}, True),
    "encoder": (FindTheMarked.observation_space, CHOICE, "stochastic", {"encoder": Attention()}, False),
}
RUN_WITHOUT_CANTER = """
import pickle, sys, onnxruntime
sys.modules["canter"] = None
jobs = pickle.load(sys.stdin.buffer)
session = onnxruntime.InferenceSession
results = {name: [session(file).run(None, one) for one in feeds] for name, (file, feeds) in jobs.items()}
pickle.dump(results, sys.stdout.buffer)
"""


def feeds_of(policy, observations):
    """As the manual says: each field by its keys, and sets as values with offsets."""
    feeds = {}
    for leaf in policy.model.obs.leaves:
        name, values = leaf.field_name, [leaf.pick(obs) for obs in observations]
        name = "obs.state" if name == "state" and policy.model.memory_size else name
        if isinstance(leaf, Dense):
            feeds[name] = np.array(values, leaf.dtype)
        elif isinstance(leaf, Graphs):
            for part, sets in leaf.parts.items():
                own = [getattr(graph, part) for graph in values]
                [element] = sets.element.leaves
                own = [np.zeros((0, *element.shape)) if one is None else one for one in own]
                feeds[f"{name}.{part}"] = np.concatenate(own).astype(element.dtype)
                feeds |= {f"{name}.{part}.offsets": np.cumsum([0, *map(len, own)])} if part != "edges" else {}
        else:
            feeds |= {f"{name}.{key}": np.concatenate([one[key] for one in values]) for key in values[0]}
            feeds[f"{name}.offsets"] = np.cumsum([0, *(len(tree_leaves(one)[0]) for one in values)])
    return feeds


@pytest.fixture(scope="module", params=[50, 1000])
def outcomes(request, tmp_path_factory):
    """For each case, what `act` gives and what ONNX Runtime gives: on all the rows at once, and on an empty first."""
    folder, rng, jobs, expected = tmp_path_factory.mktemp("onnx"), np.random.default_rng(1), {}, {}
    count = request.param
    for name, (space, action, kind, network, masked) in CASES.items():
        model = Model(space, action, canter.Network(**network), kind=kind, normalize=True, standardize=True)
        params = {key: a + 0.1 * rng.normal(size=a.shape).astype(np.float32) for key, a in model.init(rng).items()}
        params |= {key: np.full(2, 1e9, np.float32) for key in params if "time" in key and key.endswith("/origin")}
        params |= {key: np.float32([2]) for key in params if key.endswith("/tail")}
        params |= {key: np.float32([0.01]) for key in params if key == "statistics/obs/scale"}
        policy = canter.Policy.of(model, params | model.head.init(), masked)
        space.seed(0)
        is_graph = isinstance(space, spaces.Graph)
        observations = [space.sample(num_nodes=1 + row % 5) if is_graph else space.sample() for row in range(count)]
        if space == SETS:
            observations[0] = {key: values[:0] for key, values in observations[0].items()}
        more = {"state": rng.normal(size=(count, model.memory_size)).astype(np.float32)} if model.memory_size else {}
        if masked:
            more["mask"] = (rng.random((count, model.head.choices)) < 0.5) | np.isin(range(model.head.choices), (0, 4))
        rows = [{key: own[row] for key, own in more.items()} for row in range(count)]
        expected[name] = [policy.act(obs, **own) for obs, own in zip(observations, rows, strict=True)]
        first = feeds_of(policy, observations[:1]) | {key: own[:1] for key, own in more.items()}
        jobs[name] = str(policy.to_onnx(folder / f"{name}.onnx")), [feeds_of(policy, observations) | more, first]
    done = subprocess.run([sys.executable, "-c", RUN_WITHOUT_CANTER], input=pickle.dumps(jobs), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return expected, pickle.loads(done.stdout)


@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_acts_as_the_policy_does_in_a_process_without_canter(name, outcomes):
    rows = [tree_leaves(action) + ([] if state is None else [state]) for action, state in outcomes[0][name]]
    expected = list(map(np.array, zip(*rows, strict=True)))
    assert len(np.unique(expected[0])) > 1
    for whole, first, ours in zip(*outcomes[1][name], expected, strict=True):
        np.testing.assert_allclose(whole, ours, atol=1e-4, strict=True)
        np.testing.assert_allclose(first, ours[:1], atol=1e-4, strict=True)


def test_act_batch_equals_act_on_each_row():
    space = spaces.Dict({"units": SETS, "x": BOX, "action_mask": spaces.MultiBinary(6)})
    policy = canter.Policy(space, MIXED["a"], network=canter.Network(memory=4))
    (batched := gymnasium.vector.utils.batch_space(space, 20)).seed(0)
    obs, state = batched.sample(), np.random.default_rng(0).normal(size=(20, 16)).astype(np.float32)
    obs["action_mask"][:, [0, 3]] = 1
    actions, states = policy.act_batch(obs, state)
    for row, one in enumerate(gymnasium.vector.utils.iterate(batched, obs)):
        action, own = policy.act(one, state[row])
        assert action.tolist() == actions[row].tolist()
        np.testing.assert_allclose(own, states[row], atol=1e-5)
    with pytest.raises(canter.ContractError, match="a first axis for the rows"):
        policy.act_batch(one, None)


def test_an_encoder_that_reads_values_in_python_is_refused(tmp_path):
    class Branching:
        def init(self, rng, space):
            return {}

        def apply(self, ops, params, obs):
            return obs if obs.sum() > 0 else -obs

    policy = canter.Policy(BOX, CHOICE, network=canter.Network(encoder=Branching()))
    with pytest.raises(canter.UsageError, match="encoder cannot be exported to ONNX: it reads an array's values"):
        policy.to_onnx(tmp_path / "policy.onnx")


def test_the_command_exports_a_run_with_the_mask_that_it_was_trained_with(tmp_path, capsys):
    with canter.Trainer(toys.TAXI, workers=0) as trainer:
        trainer.save(tmp_path)
    assert main(["export", str(tmp_path), str(tmp_path / "taxi.onnx")]) == 0
    lines = capsys.readouterr().out.splitlines()[1:]
    assert lines == ["  input  obs: int64 [batch]", "  input  mask: bool [batch, 6]", "  output action: int64 [batch]"]
    assert main(["export", str(tmp_path), str(tmp_path / "checkpoint.safetensors")]) == 2
