"""What `check_packaging.py` runs with a default install of gradvalve and nothing else."""

import importlib.util
import shutil
import sys
from pathlib import Path

import numpy as np

import gradvalve as gv

package = Path(gv.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert not any(map(importlib.util.find_spec, ["torch", "jax", "matplotlib", "mpi4py"]))
assert not any(map(shutil.which, ["cc", "gcc", "clang"]))

x = np.random.default_rng(0).normal(size=(64, 3))
target = np.array([1.0, -2.0, 0.5])
weights = gv.Variable(np.zeros(3))
optimizer = gv.optim.SGD(weights, lr=0.3)


@gv.jit
def step(x, y):
    with gv.GradientCollector(weights) as collector:
        collector.backward(np.mean((x @ weights - y) ** 2))
    optimizer.step(collector.grads.clip_by_norm(1.0))


for _ in range(100):
    step(x, x @ target)
np.testing.assert_allclose(weights.numpy(), target, atol=1e-8)
assert step.compilations == 1
assert gv.derivative(np.reciprocal, order=3)(2.0) == -0.375
gv.save("weights.safetensors", {"weights": weights})
np.testing.assert_array_equal(gv.load("weights.safetensors")["weights"], weights.numpy())

for extra, use in {
    "plot": lambda: gv.plot_flow([gv.Grads([x])]),
    "torch": lambda: gv.convert(x, "torch"),
    "jax": lambda: gv.convert(x, "jax"),
}.items():
    try:
        use()
    except (ImportError, gv.EngineError) as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"the extra {extra} is missing, yet nothing was raised")

print("a compiled training step converged, and each missing extra was named")
