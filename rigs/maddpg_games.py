"""Small PettingZoo games with known best returns, which are strict about the rules."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from pettingzoo import ParallelEnv

Action = np.ndarray  # a discrete one is a single number
Observations = dict[str, object]  # by the agent's name, as are the next three
Rewards = dict[str, float]
Flags = dict[str, bool]
Infos = dict[str, dict[str, object]]
Payments = list[float] | dict[int, float] | np.ndarray  # by seat, which is an agent's number


class Game(ParallelEnv):
    """A game gives `start`, `look` and `pay`. `lives` has each agent's number of steps."""

    sees: Space
    does: Space

    def __init__(self, lives: Sequence[int] = (2, 2), cut: bool = False) -> None:
        self.possible_agents = [f"player_{i}" for i in range(len(lives))]
        self.lives = list(lives)
        self.cut = cut  # a life ends by truncation, not by termination

    def observation_space(self, agent: str) -> Space:
        """The same for every agent."""
        return self.sees

    def action_space(self, agent: str) -> Space:
        """The same for every agent."""
        return self.does

    def start(self) -> None:
        """Draw what a new episode needs, if anything."""

    def look(self, seat: int) -> object:
        """What the agent in this seat observes."""
        raise NotImplementedError

    def pay(self, actions: dict[int, Action]) -> Payments:
        """Play each seat's action. Returns what each seat earns."""
        raise NotImplementedError

    def view(self) -> tuple[Observations, Infos]:
        """An observation and an empty info for each agent that is still playing."""
        obs = {name: self.look(self.possible_agents.index(name)) for name in self.agents}
        return obs, {name: {} for name in obs}

    def reset(self, seed: int | None = None, options: object = None) -> tuple[Observations, Infos]:
        """Start an episode, with every agent in it."""
        self.rng = np.random.default_rng(seed)
        self.time = 0
        self.agents = self.possible_agents[:]
        self.start()
        return self.view()

    def step(self, actions: dict[str, Action]) -> tuple[Observations, Rewards, Flags, Flags, Infos]:
        """Play a step, and drop the agents whose lives are over. An illegal action is an error."""
        assert list(actions) == self.agents, "an action for an agent that has left"
        assert all(self.action_space(name).contains(action) for name, action in actions.items())
        self.time += 1
        seats = {name: self.possible_agents.index(name) for name in actions}
        paid = self.pay({seats[name]: action for name, action in actions.items()})
        rewards = {name: paid[seat] for name, seat in seats.items()}
        obs, infos = self.view()

        over = {name: self.time >= self.lives[seat] for name, seat in seats.items()}
        self.agents = [name for name in over if not over[name]]
        never = dict.fromkeys(over, False)
        terminated = never if self.cut else over
        truncated = over if self.cut else never
        return obs, rewards, terminated, truncated, infos


class Reach(Game):
    """Two walk to their goals for 10 steps. Best -1.35 and random -6.6, before scale and offset."""

    STRIDE = 0.2  # the longest step
    sees = Box(-9, 9, (2,))
    does = Box(-1, 1, (1,))

    def __init__(self, scale: float = 1, offset: float = 0) -> None:
        super().__init__(lives=(10, 10), cut=True)
        self.scale = scale
        self.offset = offset

    def start(self) -> None:
        """Scatter the walkers and the goals along a line."""
        self.places = self.rng.uniform(-1, 1, (2, 2))  # the walkers', then the goals'

    def look(self, seat: int) -> np.ndarray:
        """Its own place, and its goal's."""
        return self.places[:, seat].astype(np.float32)

    def pay(self, actions: dict[int, Action]) -> Payments:
        """Walk. Both are charged the mean distance that is left."""
        self.places[0] += self.STRIDE * np.hstack(list(actions.values()))
        walkers, goals = self.places
        distance = abs(walkers - goals).mean()
        return [self.offset - self.scale * distance] * 2


class Delay(Game):
    """The door that a cue names pays 30 steps later; action 2 pays `bait` at once. Best 1."""

    STEPS = 31
    TAKE_BAIT = 2  # the action that is no door
    sees = Box(0, 1, (4,))
    does = Discrete(3)

    def __init__(self, bait: float = 0.1) -> None:
        super().__init__(lives=(self.STEPS, self.STEPS))
        self.bait = bait

    def start(self) -> None:
        """Draw each seat's cue."""
        self.cues = self.rng.integers(2, size=2)
        self.right = np.zeros(2)  # 1 for a seat that has taken its door

    def look(self, seat: int) -> np.ndarray:
        """Whether it is time to choose, the clock, its cue, and whether it chose well."""
        clock = self.time / self.STEPS
        return np.array([self.time == 0, clock, self.cues[seat], self.right[seat]], np.float32)

    def pay(self, actions: dict[int, Action]) -> Payments:
        """Only the first actions count. Both get the mean of what the two earn."""
        if self.time == 1:
            picks = np.array(list(actions.values()))
            self.right = (picks == self.cues).astype(float)
            return [self.bait * np.mean(picks == self.TAKE_BAIT)] * 2
        is_last = self.time == self.STEPS
        return [self.right.mean() * is_last] * 2


class Quiz(Game):
    """Both must name their largest number in each of 1 to 4 rounds, for unequal pay. Best 1."""

    PRIZES = (0.99, 1.01)
    sees = Box(0, 4, (4,))
    does = Discrete(3)

    def start(self) -> None:
        """Draw the number of rounds, and three numbers for each seat."""
        self.rounds = self.rng.integers(1, 5)
        self.numbers = self.rng.random((2, 3))

    def look(self, seat: int) -> np.ndarray:
        """Its own numbers, and the rounds that are left."""
        return np.array([*self.numbers[seat], self.rounds - self.time], np.float32)

    def pay(self, actions: dict[int, Action]) -> Payments:
        """Pay after the last round. A wrong answer ends the game for both."""
        answers = self.numbers.argmax(axis=1).tolist()
        right = list(actions.values()) == answers
        self.numbers = self.rng.random((2, 3))
        self.lives = [self.rounds * right] * 2  # 0 after a wrong answer
        has_won = right and self.time == self.rounds
        return np.array(self.PRIZES) * has_won


class Sight(NamedTuple):
    """A way to observe a sign, which is 0, 1 or 2."""

    space: Space
    show: Callable[[int], object]


class Hand(NamedTuple):
    """A way to name a sign."""

    space: Space
    earn: Callable[[int, Action], float]  # what an action earns for a sign, up to 1


SIGHTS = {
    "flat": Sight(Box(0, 1, (3,)), lambda sign: np.eye(3, dtype=np.float32)[sign]),
    "discrete": Sight(Discrete(3, start=5), lambda sign: 5 + sign),
    "grid": Sight(Box(0, 255, (2, 2), np.uint8), lambda sign: 255 * np.eye(4)[sign].reshape(2, 2)),
    "dict": Sight(
        Dict({"at": Tuple([MultiDiscrete([2, 3]), MultiBinary(2)]), "fuel": Box(0, 1, ())}),
        lambda sign: {"fuel": 0.5, "at": (np.array([1, sign]), np.array([0, 1]))},
    ),
}
HANDS = {
    "pick": Hand(Discrete(3, start=-1), lambda sign, action: action + 1 == sign),
    "slide": Hand(
        Box(9.5, 12.5, (1, 1), np.float64),
        lambda sign, action: 1 - abs(action.item() - 10 - sign),
    ),
    "multi": Hand(
        MultiDiscrete([3, 4], start=[0, 1]),
        lambda sign, action: list(action) == [sign, 3 - sign],
    ),
}


class Signs(Game):
    """At each step, each earns up to 1 for naming a sign. A `mask` bars the next sign up."""

    def __init__(
        self,
        hands: Sequence[str] = ("pick", "slide"),  # a key of HANDS for each seat
        sight: str = "flat",  # a key of SIGHTS
        mask: str = "",  # where it is given: in the "info", or in a "dict" observation
        lives: Sequence[int] = (2, 2),
        cut: bool = False,
    ) -> None:
        super().__init__(lives, cut)
        self.hands = hands
        self.mask = mask
        self.signs = [0, 0]
        self.sees, self.show = SIGHTS[sight]
        if mask == "dict":
            self.sees = Dict({"observation": self.sees, "action_mask": MultiBinary(3)})

    def action_space(self, agent: str) -> Space:
        """That of the agent's own hand."""
        seat = self.possible_agents.index(agent)
        return HANDS[self.hands[seat]].space

    def look(self, seat: int) -> object:
        """Draw a new sign for this seat, and show it."""
        self.signs[seat] = int(self.rng.integers(3))
        return self.show(self.signs[seat])

    def view(self) -> tuple[Observations, Infos]:
        """The signs, with any masks in the infos or in the observations."""
        obs, infos = super().view()
        if not self.mask:
            return obs, infos
        for name in obs:
            seat = self.possible_agents.index(name)
            barred = (self.signs[seat] + 1) % 3
            legal = np.arange(3) != barred
            # A MultiDiscrete space has a mask for each of its parts.
            mask = (legal, np.ones(4)) if self.hands[seat] == "multi" else legal
            if self.mask == "info":
                infos[name] = {"action_mask": mask}
            else:
                obs[name] = {"observation": obs[name], "action_mask": mask}
        return obs, infos

    def pay(self, actions: dict[int, Action]) -> Payments:
        """Each seat earns by its own sign alone."""
        paid = {}
        for seat, action in actions.items():
            hand = HANDS[self.hands[seat]]
            paid[seat] = float(hand.earn(self.signs[seat], action))
        return paid
