"""A peer in cartpole_speed.py: PQN in rejax, on gymnax's CartPole, all compiled by JAX.

Runs in its own environment, takes the race as JSON, and prints one line of JSON.
"""

import json
import sys
import time
from typing import Any

import jax
from rejax import PQN
from rejax.evaluate import evaluate

BUDGET, ENVS, STEPS = 524_288, 16, 128


def main() -> None:
    race = json.loads(sys.argv[1])
    pqn = PQN.create(
        env=race["task"],
        total_timesteps=BUDGET,
        num_envs=ENVS,
        num_steps=STEPS,
        num_minibatches=16,
        num_epochs=5,
        learning_rate=3e-4,
        td_lambda=0.9,
        eps_start=1.0,
        eps_end=0.05,
        exploration_fraction=0.5,
    )
    rounds = round(BUDGET / (ENVS * STEPS) / race["checks"])

    def learn(state: Any) -> Any:
        return jax.lax.fori_loop(0, rounds, lambda _, now: pqn.train_iteration(now), state)

    def play(state: Any) -> Any:
        def greedy(obs: Any, _: Any) -> Any:
            return pqn.agent.apply(state.q_ts.params, obs[None]).argmax()

        return evaluate(greedy, state.rng, pqn.env, pqn.env_params, race["episodes"])[1].mean()

    # Compiling counts towards the whole process, and not towards the running time.
    state = pqn.init_state(jax.random.PRNGKey(race["seed"]))
    compiled_learn, compiled_play = (jax.jit(part).lower(state).compile() for part in (learn, play))
    started, checks, reached = time.process_time(), 0.0, False
    while not reached and state.global_step < BUDGET:
        state = jax.block_until_ready(compiled_learn(state))
        before = time.process_time()
        reached = bool(compiled_play(state) >= race["target"])
        checks += time.process_time() - before
    spent = time.process_time() - started
    print(json.dumps({"running": spent, "checks": checks, "reached": reached}))


if __name__ == "__main__":
    main()
