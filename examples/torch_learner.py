"""A plain PyTorch learner fed by `Collector`: advantage actor-critic on CartPole."""

import torch
from torch import nn

import canter


def main(rounds: int = 1500) -> float:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    actor, critic = (nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs)) for outputs in (2, 1))
    optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=3e-3)

    @torch.no_grad()
    def act(obs):
        return torch.distributions.Categorical(logits=actor(torch.as_tensor(obs))).sample().numpy()

    returns = []
    with canter.Collector("CartPole-v1", act, num_envs=16) as collector:
        for _ in range(rounds):
            batch = collector.collect(8).to_torch()
            # next_obs is the true one at an episode's end, so a time limit bootstraps and only termination does not.
            target = batch.reward.float() + 0.95 * critic(batch.next_obs)[..., 0].detach() * ~batch.terminated
            advantage = target - critic(batch.obs)[..., 0]
            log_prob = torch.distributions.Categorical(logits=actor(batch.obs)).log_prob(batch.action)
            optimiser.zero_grad()
            (advantage.square() - log_prob * advantage.detach()).mean().backward()
            optimiser.step()
            returns += [episode.returns["agent"] for episode in batch.episodes]
    return sum(returns[-20:]) / 20


if __name__ == "__main__":
    print(f"Mean return of the last 20 episodes: {main():.0f}")
