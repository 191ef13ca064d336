"""PyTorch and Flax modules as encoders."""

import sys
from functools import cache

import flax.linen as linen
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn
from torch.nn import functional

import canter
from canter.data.layout import Layout
from canter.learn.backend.jax_ops import JAX
from canter.nets.ops import NUMPY

VECTOR, TOKENS = spaces.Box(-2, 2, (4,)), spaces.MultiDiscrete([6] * 5)


class Call(nn.Module):
    """A module of some layers and a function of them."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def convolutions():
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 4, 2, 1), norm, nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
        *(nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(2, 1), groups=2), nn.GroupNorm(3, 6), nn.SiLU()),
        *(nn.AvgPool2d(2, 2, 1, count_include_pad=False), nn.Conv2d(6, 4, 1), nn.AdaptiveAvgPool2d((2, 3))),
        *(
            nn.Flatten(2),
            nn.Conv1d(4, 3, 2, padding=1),
            nn.MaxPool1d(2),
            nn.Dropout(0.5),
            nn.Flatten(),
            nn.Linear(9, 5),
        ),
    ).eval()


def transformer():
    def forward(self, tokens):
        x = torch.cat([self.first.expand(tokens.shape[0], -1, -1), self.embed(tokens)], 1)
        is_padding = functional.pad(tokens == 0, (1, 0))
        x = self.layer(x, src_key_padding_mask=is_padding)
        x = self.attend(x[:, :2], x, x)[0]
        return torch.cat([x[:, 0], x.mean(1), x.max(1).values], -1)

    layers = {"embed": nn.Embedding(6, 8, padding_idx=0), "first": nn.Parameter(torch.randn(1, 1, 8))}
    layers["layer"] = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)
    return Call(forward, attend=nn.MultiheadAttention(8, 2, batch_first=True), **layers)


def arithmetic():
    def forward(self, obs):
        x = self.dense(obs["x"]) + functional.one_hot(obs["more"][0], 6).float()
        with torch.no_grad():
            fixed = self.dense(obs["x"] * 2)
        one, other = x.chunk(2, -1)
        parts = [
            *(function(x) for function in (functional.elu, functional.softplus, functional.mish, torch.sigmoid)),
            *(functional.leaky_relu(x), functional.log_softmax(x, -1), functional.normalize(x), self.norm(x)),
            *(x.clamp(-0.5, 0.5), x.std(1, keepdim=True), torch.where(x > 0, x.sin(), 1 - x**2), fixed, x.detach()),
            *(torch.stack([one, other], 1).sum(1), torch.einsum("bi,bj->bij", one, other).flatten(1), x[:, 1::2] / 3),
            obs["more"][1].float() / 255,
        ]
        return torch.cat(parts, 1)

    return Call(forward, dense=nn.Linear(4, 6), norm=nn.RMSNorm(6))


NESTED = spaces.Dict({"x": VECTOR, "more": spaces.Tuple([spaces.Discrete(6), spaces.Box(0, 255, (2,), np.uint8)])})
MODULES = {convolutions: spaces.Box(-2, 2, (2, 15, 17)), transformer: TOKENS, arithmetic: NESTED}


def batch(space, rows):
    (batched := gymnasium.vector.utils.batch_space(space, rows)).seed(0)
    return batched.sample()


@cache
def made(make):
    torch.manual_seed(0)
    return (module := make()), canter.from_torch(module), MODULES[make], batch(MODULES[make], 7)


@pytest.mark.parametrize("make", MODULES)
def test_features_and_gradients_agree_with_pytorch(make):
    module, encoder, space, obs = made(make)
    params = encoder.init(None, space)
    expected = module(jax.tree.map(torch.as_tensor, obs))
    direction = np.random.default_rng(0).normal(size=expected.shape).astype(np.float32)
    (expected * torch.as_tensor(direction)).sum().backward()
    np.testing.assert_allclose(encoder.apply(NUMPY, params, obs), expected.detach(), atol=1e-4)
    one = jax.tree.map(lambda array: array[:1], obs)
    np.testing.assert_allclose(encoder.apply(NUMPY, params, one), expected.detach()[:1], atol=1e-4)

    def loss(params):
        return ((features := encoder.apply(JAX, params, obs)) * direction).sum(), features

    gradients, features = jax.jit(jax.grad(loss, has_aux=True))(params)
    np.testing.assert_allclose(features, expected.detach(), atol=1e-4)
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(gradients[name], weight.grad, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("make", MODULES)
def test_onnx_runtime_runs_a_pytorch_encoder(make, tmp_path):
    import onnxruntime

    _, encoder, space, obs = made(make)
    policy = canter.Policy(space, spaces.Box(-9, 9, (3,)), network=canter.Network(encoder=encoder))
    session = onnxruntime.InferenceSession(policy.to_onnx(tmp_path / "policy.onnx"))
    [exported] = session.run(None, {leaf.field_name: leaf.pick(obs) for leaf in policy.model.obs.leaves})
    np.testing.assert_allclose(exported, policy.act_batch(obs)[0], atol=1e-5)


def test_a_stable_baselines_extractor_gets_observations_as_it_does_there():
    own = {"choice": spaces.Discrete(3), "picture": spaces.Box(0, 255, (2, 36, 40), np.uint8)}
    module = CombinedExtractor(spaces.Dict(own), 8)
    space = spaces.Dict(own | {"picture": spaces.Box(0, 255, (36, 40, 2), np.uint8)})
    encoder, obs = canter.from_torch(module), batch(space, 4)
    theirs = {"choice": torch.tensor(obs["choice"]), "picture": torch.tensor(obs["picture"]).permute(0, 3, 1, 2)}
    expected = module(preprocess_obs(theirs, spaces.Dict(own))).detach()
    np.testing.assert_allclose(encoder.apply(NUMPY, encoder.init(None, space), obs), expected, atol=1e-5)


def assigns(self, x):
    x = x * 2
    x[:, 0] = 0
    return x


@pytest.mark.parametrize(
    ("module", "told"),
    [
        (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), r"Layer '1' \(BatchNorm1d\) is in training mode"),
        (nn.Sequential(nn.Sequential(nn.Dropout(0.1))), r"Layer '0.0' \(Dropout\) is in training mode"),
        (nn.Sequential(Call(lambda _, x: x.sort().values)), r"Layer '0' \(Call\) uses the operation sort"),
        (nn.Sequential(nn.Unflatten(1, (2, 2))), r"ends with layer '0' \(Unflatten\), returned shape \(5, 2, 2\)"),
        (nn.Sequential(nn.Tanh(), nn.Linear(5, 4)), r"fails on a batch of Box.* layer '1' \(Linear\)"),
        (Call(lambda _, x: x if x.sum() > 0 else -x), "branches on a tensor's values"),
        (Call(assigns), "Call.forward assigns to a part or a view"),
    ],
)
def test_a_pytorch_module_that_cannot_be_served_is_refused_with_its_layer(module, told):
    with pytest.raises(canter.UsageError, match=told):
        canter.Policy(VECTOR, spaces.Discrete(2), network=canter.Network(encoder=canter.from_torch(module)))


class Linen(linen.Module):
    extra: str = ""

    @linen.compact
    def __call__(self, x):
        x = linen.LayerNorm()(linen.Dense(6)(x))
        x = linen.Dropout(0.5, deterministic=self.extra != "dropout")(x)
        return linen.BatchNorm(use_running_average=self.extra != "norm")(x)[
            ..., None if self.extra == "axis" else slice(6)
        ]


def nnx_module(*more):
    return nnx.Sequential(nnx.Linear(4, 6, rngs=nnx.Rngs(0)), nnx.tanh, *more)


def test_features_and_gradients_agree_with_flax():
    obs, module = batch(VECTOR, 5), nnx_module()
    variables = Linen().init(jax.random.key(3), obs)
    expected = jax.grad(lambda own: jnp.sin(Linen().apply(own, obs)).sum())(variables)["params"]["Dense_0"]["kernel"]
    (other,) = jax.tree.leaves(nnx.grad(lambda own: jnp.sin(own(obs)).sum())(module)["layers"][0]["kernel"])
    for encoder, features, name, gradient in [
        (canter.from_flax(Linen().bind(variables)), Linen().apply(variables, obs), "params/Dense_0/kernel", expected),
        (canter.from_flax(module), module(obs), "layers/0/kernel", other),
    ]:
        params = encoder.init(np.random.default_rng(0), VECTOR)
        np.testing.assert_allclose(encoder.apply(NUMPY, params, obs), features, atol=1e-5)
        found = jax.grad(lambda own, encoder=encoder: jnp.sin(encoder.apply(JAX, own, obs)).sum())(params)
        np.testing.assert_allclose(found[name], gradient, atol=1e-5)
    linen_encoder = canter.from_flax(Linen()).traced(Layout(VECTOR, "obs"))
    assert linen_encoder.frozen == {"batch_stats/BatchNorm_0/mean", "batch_stats/BatchNorm_0/var"}


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: Linen("dropout"), "Dropout_0.*training mode"),
        (lambda: Linen("norm"), "BatchNorm_0.*training mode"),
        (lambda: Linen("axis"), r"Linen returned shape \(3, 6, 1\)"),
        (lambda: nnx_module(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), "'layers/2/.*training mode"),
        (lambda: nnx_module(nnx.BatchNorm(6, rngs=nnx.Rngs(0))), "'layers/2/mean.*training mode"),
    ],
)
def test_a_flax_module_that_cannot_be_served_is_refused_with_its_layer(make, told):
    with pytest.raises(canter.UsageError, match=told):
        canter.Policy(VECTOR, spaces.Discrete(2), network=canter.Network(encoder=canter.from_flax(make())))


def test_a_flax_encoder_is_refused_by_export(tmp_path):
    policy = canter.Policy(VECTOR, spaces.Discrete(2), network=canter.Network(encoder=canter.from_flax(nnx_module())))
    with pytest.raises(canter.UsageError, match="cannot be exported to ONNX: a Flax module runs only in JAX"):
        policy.to_onnx(tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_a_module_starts_from_its_weights_trains_those_not_frozen_and_resumes_without_pytorch_in_workers(tmp_path):
    def make():
        module = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8))
        module[0].requires_grad_(False)
        return module

    def env():  # By value, so that a worker does not import this file.
        env = gymnasium.make("Pendulum-v1")
        env.unwrapped.frameworks = lambda: sorted({"torch", "jax", "flax"} & set(sys.modules))
        return env

    module, td3 = make(), canter.TD3(warmup_steps=32, updates=4)
    network = canter.Network(hidden=(8,), encoder=(encoder := canter.from_torch(module)))
    with canter.Trainer(env, td3, network=network, out=tmp_path, workers=1) as trainer:
        torch.testing.assert_close(encoder.trained(trainer.policy).state_dict(), module.state_dict())
        trainer.train(128)
        trained = encoder.trained(trainer.policy)
        assert trainer.act_in == "workers"
        assert trainer._resources.envs.pool.visit(lambda env: env.unwrapped.frameworks(), {0: ()}, "") == [[]]
    assert torch.equal(trained[0].weight, module[0].weight)
    assert not torch.equal(trained[2].weight, module[2].weight)
    with canter.load(tmp_path, env, encoder=(again := canter.from_torch(make())), workers=0) as loaded:
        torch.testing.assert_close(again.trained(loaded.policy).state_dict(), trained.state_dict())
        assert loaded.train(64).steps == 64


@pytest.mark.parametrize("algorithm", [canter.PPO, canter.DQN, canter.SAC, canter.TD3])
@pytest.mark.parametrize("framework", ["torch", "flax"])
def test_every_algorithm_trains_a_module_and_keeps_a_frozen_one(algorithm, framework):
    env, size = ("CartPole-v1", 4) if algorithm in (canter.PPO, canter.DQN) else ("Pendulum-v1", 3)
    settings = {} if algorithm is canter.PPO else {"warmup_steps": 32}
    for frozen in (False, True):
        if framework == "torch":
            encoder, weights = canter.from_torch(nn.Linear(size, 8), frozen), lambda own: own.weight.detach()
        else:
            encoder, weights = (
                canter.from_flax(nnx.Linear(size, 8, rngs=nnx.Rngs(0)), frozen),
                lambda own: own.kernel[...],
            )
        network = canter.Network(hidden=(8,), encoder=encoder)
        with canter.Trainer(env, algorithm(rollout_steps=32, **settings), network=network, workers=0) as trainer:
            before = weights(encoder.trained(trainer.policy))
            trainer.train(1024 if algorithm is canter.PPO else 96)
            assert np.array_equal(weights(encoder.trained(trainer.policy)), before) == frozen
            assert trainer.act_in == {"torch": "workers", "flax": "caller"}[framework]


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


class Around(nn.Module):
    """A dense layer, and then `after(self, features)`."""

    def __init__(self, after):
        super().__init__()
        self.dense, self.after, self.calls = nn.Linear(4, 8), after, 0
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        return self.after(self, self.dense(x))


def counting(module, x):
    module.calls += 1
    return x + module.calls


def hooked(module, x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


def with_backward_hook():
    module = nn.Linear(4, 8)
    module.register_full_backward_hook(lambda *_: None)
    return module


@pytest.mark.parametrize(
    ("module", "told"),
    [
        (Around(lambda self, x: x - x.mean(0)), "mixes rows"),
        (
            nn.Sequential(nn.Unflatten(1, (1, 4)), nn.TransformerEncoderLayer(4, 1, 4), nn.Flatten()).eval(),
            "mixes rows",
        ),
        (Around(lambda self, x: StraightThrough.apply(x)), r"backward pass of its own \(StraightThrough\)"),
        (Around(hooked), "backward pass of its own"),
        (with_backward_hook(), "backward pass of its own"),
        (Around(lambda self, x: x + 0 * self.total.add_(1)), "changes 'total'"),
        (Around(counting), "changes what the next call gives"),
    ],
)
def test_a_pytorch_module_that_would_train_otherwise_than_in_pytorch_is_refused(module, told):
    with pytest.raises(canter.UsageError, match=told):
        canter.Trainer("CartPole-v1", network=canter.Network(encoder=canter.from_torch(module)), workers=0)


def test_flax_modules_and_array_code_that_mix_rows_or_keep_state_are_refused_too():
    from flax import linen, nnx

    class Centred(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(4, kernel_init=linen.initializers.zeros)(x - x.mean(0))

    class Counting(nnx.Module):
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return x + self.calls

    class Pooled:
        def init(self, rng, space):
            return {}

        def apply(self, ops, params, obs):
            return obs / abs(obs).max()

    for encoder, told in [
        (canter.from_flax(Centred()), "mixes rows"),
        (Pooled(), "mixes rows"),
        (canter.from_flax(Counting()), "keep no state"),
    ]:
        with pytest.raises(canter.UsageError, match=told):
            canter.Trainer("CartPole-v1", network=canter.Network(encoder=encoder), workers=0)


def test_workers_that_act_for_a_flax_module_keep_jax_on_the_cpu(monkeypatch):
    from flax import linen

    def platforms(env):
        return sys.modules["jax"].config.jax_platforms

    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    network = canter.Network(encoder=canter.from_flax(linen.Dense(2)))
    with canter.Trainer("CartPole-v1", network=network, num_envs=1, workers=1) as trainer:
        trainer.evaluate(1)
        assert trainer._resources.evaluator._pool.visit(platforms, {0: ()}, "") == ["cpu"]
