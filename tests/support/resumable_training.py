"""A training run that saves after every step, and resumes from its file if there is one.

Arguments: the file, and a step whose save stops just before the rename, to wait to be killed.
"""

import sys
from pathlib import Path

import numpy as np

import gradvalve as gv

STEPS = 12


def train(path):
    random = np.random.default_rng(0)
    shapes = {"table": (20, 4), "output": (4, 3)}
    params = gv.variables({name: random.normal(size=shape) for name, shape in shapes.items()})
    optimizer = gv.optim.AdamW(params, lr=lambda step: 0.1 / (1 + step), lazy=True)
    if path.exists():
        saved = gv.load(path)
        optimizer.params, optimizer.state = saved["params"], saved["optimizer"]
        random.bit_generator.state = saved["random"]

    @gv.jit
    def step(ids):
        with gv.GradientCollector(params) as collector:
            hidden = gv.nn.gelu(gv.nn.embedding(ids, params["table"], sparse=True))
            collector.backward(gv.nn.cross_entropy(hidden @ params["output"], ids % 3))
        optimizer.step(collector.grads.clip_by_norm(1.0))

    first = int(optimizer.state["step"])
    for _ in range(first, STEPS):
        step(random.integers(20, size=8))
        state = {"optimizer": optimizer.state, "random": random.bit_generator.state}
        gv.save(path, {"params": params, **state})
    return first


def wait_in_save(number):
    renames = iter(range(1, STEPS + 1))

    def hook(event, arguments):
        is_save = event == "os.rename" and str(arguments[1]).endswith(".safetensors")
        if is_save and next(renames) == number:
            print("saving", flush=True)
            sys.stdin.read()

    sys.addaudithook(hook)


if __name__ == "__main__":
    wait_in_save(int(sys.argv[2]))
    train(Path(sys.argv[1]))
