"""Tree search over the learned model, in NumPy, for many games at once.

Each simulation adds one node to every game's tree, so node `n` is the one that simulation `n` added
and the root is node 0. Statistics belong to edges, in arrays indexed by game, node and action.
"""

import numpy as np

import gradvalve as gv
import muzero_model as model

SIMULATIONS = 16
FIRST_CONSTANT, SECOND_CONSTANT = 1.25, 19652
NOISE_CONCENTRATION, NOISE_SHARE = 0.25, 0.25
ONE_HOT = np.eye(model.ACTIONS, dtype=np.float32)


class Trees:
    """One search tree a game. A child of 0 marks an edge that has not been tried."""

    def __init__(self, root_states: np.ndarray, root_priors: np.ndarray) -> None:
        count = len(root_states)
        edges = (count, SIMULATIONS + 1, model.ACTIONS)
        self.games = np.arange(count)
        self.states = np.zeros((count, SIMULATIONS + 1, model.STATE), np.float32)
        self.children = np.zeros(edges, np.int64)
        self.priors, self.rewards, self.visits, self.returns = np.zeros((4, *edges))
        self.lowest, self.highest = np.full(count, np.inf), np.full(count, -np.inf)
        self.states[:, 0], self.priors[:, 0] = root_states, root_priors

    def best_actions(self) -> np.ndarray:
        """At every node, the action with the highest bound: its scaled value plus a bonus."""
        tried = self.visits > 0
        lowest, span = self.lowest[:, None, None], (self.highest - self.lowest)[:, None, None]
        means = self.returns / np.maximum(self.visits, 1)
        # An untried action counts as the best seen. As the worst, it would lose to whichever came
        # first, the policy would learn that habit, and a run could stay stuck in it.
        values = np.where(tried, (means - lowest) / np.maximum(span, 1e-6), 1)
        total = 1 + self.visits.sum(axis=2, keepdims=True)
        weight = FIRST_CONSTANT + np.log((total + SECOND_CONSTANT + 1) / SECOND_CONSTANT)
        return np.argmax(values + weight * self.priors * np.sqrt(total) / (1 + self.visits), axis=2)

    def descend(self) -> list[tuple]:
        """The edges from each root to an untried one: for each depth, (games, nodes, actions)."""
        best, path = self.best_actions(), []
        games, nodes = self.games, np.zeros_like(self.games)
        while len(games):
            edges = (games, nodes, best[games, nodes])
            path.append(edges)
            children = self.children[edges]
            games, nodes = games[children > 0], children[children > 0]
        return path

    def back_up(self, path: list[tuple], leaf_values: np.ndarray) -> None:
        returns = leaf_values.astype(np.float64)
        for edges in reversed(path):
            games = edges[0]
            returns[games] = self.rewards[edges] + model.DISCOUNT * returns[games]
            self.returns[edges] += returns[games]
            self.visits[edges] += 1
            means = self.returns[edges] / self.visits[edges]
            self.lowest[games] = np.minimum(self.lowest[games], means)
            self.highest[games] = np.maximum(self.highest[games], means)


class Planner:
    """Searches with the current values of `params`, which its compiled networks read each call."""

    def __init__(self, params: dict) -> None:
        def begin(observations):
            state = model.represent(params, observations)
            return state, gv.nn.softmax(model.predict(params, state)[0], axis=1)

        def imagine(state, actions):
            state, reward = model.advance(params, state, actions)
            policy, value = model.predict(params, state)
            priors = gv.nn.softmax(policy, axis=1)
            return state, priors, model.expected(reward), model.expected(value)

        self.begin, self.imagine = gv.jit(begin), gv.jit(imagine)

    def policies(self, observations: np.ndarray, noise: np.random.Generator | None) -> np.ndarray:
        """Each action's share of the visits from each observation. `noise` adds exploration."""
        states, priors = self.begin(observations)
        if noise is not None:
            shares = noise.dirichlet([NOISE_CONCENTRATION] * model.ACTIONS, len(priors))
            priors = (1 - NOISE_SHARE) * priors + NOISE_SHARE * shares
        trees = Trees(states, priors)
        parents, actions = np.zeros((2, len(states)), np.int64)
        for node in range(1, SIMULATIONS + 1):
            path = trees.descend()
            for games, nodes, taken in path:
                parents[games], actions[games] = nodes, taken
            trees.states[:, node], trees.priors[:, node], rewards, values = self.imagine(
                trees.states[trees.games, parents], ONE_HOT[actions]
            )
            trees.children[trees.games, parents, actions] = node
            trees.rewards[trees.games, parents, actions] = rewards
            trees.back_up(path, values)
        return trees.visits[:, 0] / SIMULATIONS
