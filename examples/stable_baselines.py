"""Stable-Baselines3 on canter's workers. Only `vec_env_cls` has changed."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from canter.sb3 import VecEnv


def main(steps: int = 30_000) -> float:
    envs = make_vec_env("CartPole-v1", n_envs=16, vec_env_cls=VecEnv)
    model = PPO("MlpPolicy", envs, n_steps=64, batch_size=256, learning_rate=2e-3, seed=0).learn(steps)
    mean, _ = evaluate_policy(model, envs, n_eval_episodes=16)
    envs.close()
    return mean


if __name__ == "__main__":
    print(f"Mean return: {main():.0f}")
