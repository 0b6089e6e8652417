"""gradvalve beside pytrees, Equinox, optax and `jax.jit`, and what it refuses there."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import gradvalve as gv
from gradvalve.engines.jax.version import require_supported_jax
from support.engines import assert_close


class Net(eqx.Module):
    """Holds arrays, functions, a float, a flag and static fields."""

    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout

    def __init__(self):
        self.mlp = eqx.nn.MLP(2, 2, 2, 1, jnp.tanh, key=jax.random.key(0))
        self.dropout = eqx.nn.Dropout(0.25)


def net_loss(net, x, key):
    return jnp.sum(net.dropout(net.mlp(x), key=key) ** 2)


@jax.tree_util.register_pytree_node_class
class Box:
    """A pytree that is neither a dataclass nor a mapping."""

    def __init__(self, content, label):
        self.content, self.label = content, label

    def tree_flatten(self):
        return (self.content,), self.label

    @classmethod
    def tree_unflatten(cls, label, children):
        return cls(*children, label)


def assert_trees_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(assert_close, actual, expected)


@pytest.mark.parametrize(
    "gradient",
    [gv.grad(net_loss), gv.jit(gv.grad(net_loss)), gv.grad(gv.checkpoint(net_loss))],
    ids=["bare", "jit", "checkpoint"],
)
def test_an_equinox_module_is_a_parameter_tree(gradient):
    arguments = Net(), jnp.array([1.0, 2.0]), jax.random.key(1)
    expected = eqx.filter_grad(net_loss)(*arguments)
    assert jnp.any(expected.mlp.layers[0].weight != 0)
    assert_trees_close(gradient(*arguments).tree, expected)


def test_optax_and_a_gradvalve_optimizer_take_the_same_step():
    net, x, key = Net(), jnp.array([1.0, 2.0]), jax.random.key(1)
    grads = gv.grad(net_loss)(net, x, key)
    adam = optax.adam(0.1)
    updates, _ = adam.update(grads.tree, adam.init(eqx.filter(net, eqx.is_array)))
    stepped = gv.optim.Adam(net, lr=0.1).step(grads)
    assert stepped.dropout.p == 0.25
    expected = eqx.apply_updates(net, updates)
    assert_trees_close(eqx.filter(stepped, eqx.is_array), eqx.filter(expected, eqx.is_array))


def test_any_registered_type_is_a_tree():
    grads = gv.grad(lambda box: box.content**2)(Box(jnp.array(3.0), "cube"))
    assert grads.tree.label == "cube"
    assert_close(grads.tree.content, 6)
    with pytest.raises(gv.StructureError, match="static fields of Box"):
        grads + Box(jnp.array(1.0), "ball")


def test_grads_and_sparse_rows_are_pytrees():
    rows = gv.RowSparse(jnp.array([1]), jnp.array([4.0]), (3,))
    grads = gv.Grads({"w": jnp.array(3.0), "table": rows})
    doubled = jax.jit(lambda g: g + g)(grads)
    assert isinstance(doubled, gv.Grads)
    assert_close(doubled["table"].to_dense(), [0, 8, 0])

    dense = gv.Grads({"w": jnp.array(3.0)})
    total = jax.lax.scan(lambda carry, _: (carry + dense, None), dense, length=2)[0]
    assert_close(total["w"], 9)
    assert_close(jax.grad(lambda g: g.dot(g))(dense)["w"], 6)
    assert jax.tree.map(jnp.shape, jax.eval_shape(lambda: dense)).tree == {"w": ()}


def test_a_whole_step_runs_under_jax_jit():
    params = {"w": jnp.array([3.0, 4.0])}
    optimizer = gv.optim.SGD(params, lr=0.5)

    @jax.jit
    def step(params, state):
        with gv.GradientCollector(params) as collector:
            collector.collect(lambda p: p["w"] @ p["w"])
        return optimizer.update(collector.grads.clip_by_norm(1.0), state, params)

    assert_close(step(params, optimizer.state)[0]["w"], [2.7, 3.6])


def test_jit_compiles_again_for_a_constant_and_not_for_a_lone_float():
    compiled = gv.jit(lambda x, settings: x ** settings["power"] * settings["rate"])
    for power, rate, compilations in [(1, 0.5, 1), (1, 2.0, 1), (2, 2.0, 2), (True, 2.0, 3)]:
        assert_close(compiled(jnp.array(3.0), {"power": power, "rate": rate}), 3**power * rate)
        assert compiled.compilations == compilations
    assert "multiply" in compiled.describe(jnp.array(3.0), {"power": 2, "rate": 2.0})


def test_jit_names_a_constant_that_cannot_be_hashed():
    with pytest.raises(gv.StructureError, match=r"\['tags'\]"):
        gv.jit(lambda p: p["w"])({"w": jnp.array(1.0), "tags": {"a"}})


def test_everything_works_without_float64():
    def loss(params, x):
        scaled = gv.clip_gradient(gv.scale_gradient(params["w"], 0.5), max_norm=100.0)
        return jnp.mean(scaled * x)

    jax.config.update("jax_enable_x64", False)
    try:
        params = gv.convert({"w": np.array(1.0)}, "jax")
        grads = gv.accumulate(loss, 3)(params, jnp.array([1.0, 2.0, 3.0, 10.0]))[1]
        stepped = gv.optim.Adam(params, lr=0.25).step(grads.clip_by_norm(1.0))
        assert grads["w"].dtype == grads.norm().dtype == stepped["w"].dtype == np.float32
        assert_close(grads["w"], 2, rtol=1e-6)
        assert_close(stepped["w"], 0.75, rtol=1e-5)
    finally:
        jax.config.update("jax_enable_x64", True)


def test_results_stay_on_the_device_of_their_arguments():
    device = jax.devices("cpu")[1]
    params = jax.device_put({"w": jnp.array([1.0, 2.0]), "unused": jnp.array(1.0)}, device)
    with gv.GradientCollector(params) as collector:
        before = collector.grads
        collector.collect(lambda p: p["w"] @ gv.reverse_gradient(p["w"], 0.5))
    stepped = gv.optim.Adam(params).step(collector.grads)
    by_grad = gv.grad(lambda p: p["w"][0])(params)
    for path, leaf in jax.tree.leaves_with_path([before, collector.grads, by_grad, stepped]):
        assert leaf.devices() == {device}, path


@pytest.mark.parametrize("check_vma", [True, False])
def test_in_a_shard_map_each_device_gets_the_gradient_of_its_own_loss(check_vma):
    def shard(w, c):
        return gv.grad(lambda w: jnp.mean(w * c))(w)[None]

    assert_close(_on_two_devices(shard, PartitionSpec("data"), check_vma), [1.5, 6.5])


def test_in_a_shard_map_a_loss_over_all_devices_gets_its_whole_gradient():
    def shard(w, c):
        return gv.grad(lambda w: jax.lax.pmean(jnp.mean(w * c), "data"))(w)

    assert_close(_on_two_devices(shard, PartitionSpec(), check_vma=True), 4)


def _on_two_devices(shard, out_specs, check_vma):
    mapped = jax.shard_map(
        shard,
        mesh=Mesh(jax.devices("cpu")[:2], "data"),
        in_specs=(PartitionSpec(), PartitionSpec("data")),
        out_specs=out_specs,
        check_vma=check_vma,
    )
    return jax.jit(mapped)(jnp.array(1.0), jnp.array([1.0, 2.0, 3.0, 10.0]))


def test_convert_copies():
    source = np.zeros(1024)
    converted = gv.convert(source, "jax")
    source += 1
    back = gv.convert(converted, "numpy")
    back += 2
    assert not converted.any()


def test_backward_points_to_collect():
    x = jnp.array(1.0)
    with gv.GradientCollector(x) as collector, pytest.raises(gv.EngineError, match="collect"):
        collector.backward(2 * x)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, gv.jit], ids=["jit", "grad", "gv.jit"])
def test_a_stateful_step_under_a_trace_points_to_update(transform):
    optimizer = gv.optim.SGD({"w": jnp.array(1.0)}, lr=0.5)
    with pytest.raises(gv.TraceError, match="update"):
        transform(lambda g: optimizer.step({"w": g})["w"])(jnp.array(1.0))
    assert_close(optimizer.step({"w": jnp.array(1.0)})["w"], 0.5)


def test_a_collector_from_outside_is_refused_under_jit():
    with gv.GradientCollector({"w": jnp.array(1.0)}) as collector:
        collector.collect(lambda p: 2 * p["w"])
        with pytest.raises(gv.TraceError, match="inside the function"):
            jax.jit(lambda x: collector.collect(lambda p: x * p["w"]))(3.0)
    assert_close(collector.grads["w"], 2)


def test_a_traced_array_cannot_be_converted():
    with pytest.raises(gv.TraceError, match="cannot leave JAX"):
        jax.grad(lambda x: gv.convert(x, "numpy"))(jnp.array(1.0))


def test_a_jax_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.4.38")
    monkeypatch.setattr(jax, "__version_info__", (0, 4, 38))
    with pytest.raises(gv.EngineError, match=r"or later, and found 0\.4\.38"):
        require_supported_jax()
