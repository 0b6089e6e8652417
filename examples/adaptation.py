"""What the two domain-adversarial examples share: batches, schedules, results and the picture.

The method and its schedules are those of Ganin and Lempitsky (2015).
"""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple

from console import report

import numpy as np

import gradvalve as gv
from digits_data import Domains
from pictures import BLUE, ORANGE, picture

HALF_BATCH = 64
BETAS = (0.5, 0.999)
TITLES = {"source_only": "Source only", "dann": "With gradient reversal"}


class Outcome(NamedTuple):
    """What one training run ends with. The features are those of source and held-out digits."""

    accuracy: float
    seconds: float
    compilations: int
    source_features: np.ndarray
    target_features: np.ndarray


def learning_rate(initial: float, steps: int) -> Callable:
    """The rate as a function of the step count."""
    return lambda count: initial / (1 + 10 * count / steps) ** 0.75


def reversal_at(progress: float) -> float:
    """From 0 to nearly 1, so that the domain head learns something before it is opposed."""
    return 2 / (1 + math.exp(-10 * progress)) - 1


def draw_batch(random: np.random.Generator, domains: Domains) -> tuple[np.ndarray, np.ndarray]:
    """Source images followed by as many target images, and the labels of the first half."""
    source = random.integers(len(domains.source), size=HALF_BATCH)
    target = random.integers(len(domains.target), size=HALF_BATCH)
    images = np.concatenate([domains.source[source], domains.target[target]])
    return images, domains.source_labels[source]


def domain_loss(logits):
    """The mean logistic loss on the source half of a batch, plus that on the target half."""
    xp = gv.namespace(logits)
    source, target = logits[:HALF_BATCH], logits[HALF_BATCH:]
    return xp.mean(gv.nn.softplus(source)) + xp.mean(gv.nn.softplus(-target))


def present(options: argparse.Namespace, outcomes: dict[str, Outcome], samples: dict) -> None:
    """Draw and print both runs. `samples` has a few images of each domain, by its name."""
    with picture(options.picture, inches=(10, 6.4)) as figure:
        strips, maps = figure.subfigures(2, height_ratios=[1, 4.5])
        for axes, (name, images) in zip(strips.subplots(1, 2), samples.items(), strict=True):
            draw_strip(axes, name, images)
        for axes, (name, outcome) in zip(maps.subplots(1, 2), outcomes.items(), strict=True):
            draw_features(axes, outcome, points=20 if options.short else 300)
            axes.set_title(f"{TITLES[name]}: {outcome.accuracy:.1%} on the target")
        maps.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)

    results = {name: outcome.accuracy for name, outcome in outcomes.items()}
    results["compilations"] = max(outcome.compilations for outcome in outcomes.values())
    results["seconds"] = sum(outcome.seconds for outcome in outcomes.values())
    rows = [
        [TITLES[name], f"{run.accuracy:.1%}", f"{run.seconds:.1f}", str(run.compilations)]
        for name, run in outcomes.items()
    ]
    report(options, results, [["Training", "Target accuracy", "Seconds", "Compilations"], *rows])


def draw_strip(axes, name: str, images: np.ndarray) -> None:
    for place, image in enumerate(images):
        extent = (place, place + 0.9, 0, 0.9)
        axes.imshow((image - image.min()) / np.ptp(image), cmap="gray", extent=extent)
    axes.set(title=name, xlim=(-0.2, len(images) + 0.1))
    axes.set_axis_off()


def draw_features(axes, outcome: Outcome, points: int) -> None:
    """Both domains' features on one t-SNE map: adapted features overlap, the others do not."""
    from sklearn.manifold import TSNE

    features = np.concatenate([outcome.source_features[:points], outcome.target_features[:points]])
    embedding = TSNE(perplexity=min(30, points), max_iter=500, random_state=0)
    source, target = np.split(embedding.fit_transform(features), 2)
    axes.scatter(*source.T, s=12, color=BLUE, alpha=0.7, label="features of source digits (t-SNE)")
    axes.scatter(*target.T, s=12, color=ORANGE, alpha=0.7, label="features of target digits")
    axes.set_axis_off()
