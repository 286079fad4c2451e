"""Train the walkers that collect the `walker2d-demo` data set.

One PPO run is kept at four stages, from stumbling to running. It takes about half an hour on one core:

    python scripts/train_demo_policies.py rlpipe/tasks/demo_policies.npz
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

STEPS_PER_SNAPSHOT = 65_536
SNAPSHOTS = 56
SHARES_OF_BEST_RETURN = (0.2, 0.5, 0.8, 1.0)


def snapshot(model: PPO, env: VecNormalize) -> dict[str, np.ndarray]:
    """Return the actor's arrays, with the mean return of its latest training episodes."""
    arrays = {
        "mean": env.obs_rms.mean,
        "std": np.sqrt(env.obs_rms.var + env.epsilon),
        "noise": model.policy.log_std.detach().exp().numpy(),
        "return": np.mean([episode["r"] for episode in model.ep_info_buffer]),
    }
    hidden = model.policy.mlp_extractor.policy_net
    for number, layer in enumerate([hidden[0], hidden[2], model.policy.action_net]):
        arrays[f"weight{number}"] = layer.weight.detach().numpy()
        arrays[f"bias{number}"] = layer.bias.detach().numpy()
    return {name: np.array(array, dtype=np.float32) for name, array in arrays.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output

    torch.set_num_threads(1)
    env = VecNormalize(make_vec_env("Walker2d-v4", n_envs=16, seed=0))
    model = PPO(
        "MlpPolicy",
        env,
        n_steps=512,
        batch_size=256,
        stats_window_size=50,
        policy_kwargs={"log_std_init": -1.0},
        seed=0,
        device="cpu",
    )
    snapshots = []
    for number in range(SNAPSHOTS):
        model.lr_schedule = lambda _, remaining=1 - number / SNAPSHOTS: 4e-4 * remaining
        model.learn(STEPS_PER_SNAPSHOT, reset_num_timesteps=False)
        snapshots.append(snapshot(model, env))
        print(f"{model.num_timesteps} steps: return {snapshots[-1]['return']:.0f}", flush=True)

    returns = np.array([arrays["return"] for arrays in snapshots])
    kept = [snapshots[np.abs(returns - share * returns.max()).argmin()] for share in SHARES_OF_BEST_RETURN]
    np.savez(output, **{name: np.stack([arrays[name] for arrays in kept]) for name in kept[0]})


if __name__ == "__main__":
    main()
