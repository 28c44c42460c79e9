import jax
import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, RidgeCV

from skipnet.vision.api import Model
from skipnet.vision.compression.head import PENALTIES, ridge
from skipnet.vision.inference.evaluation import onnx_logits
from skipnet.vision.model.channels import channel_groups
from skipnet.vision.model.graph import BASIS
from skipnet.vision.model.network import ConvNet
from skipnet.vision.pruning.importance import by_fisher, by_magnitude
from skipnet.vision.pruning.least_squares import Rows, refit
from skipnet.vision.pruning.low_rank import Directions, Moments, factorised
from skipnet.vision.pruning.planning import PruningPlan, least_cost, plan_pruning, pruned
from skipnet.vision.pruning.reconstruction import reconstructed
from tests.skipnet.vision.small import random_images


@pytest.mark.parametrize("dropped", [(), ("stage1.1.conv3",)])
def test_removing_channels_gives_the_outputs_of_masking_them(resnet, dropped):
    network, rng = resnet.network, np.random.default_rng(len(dropped))
    group_of = {name: group for name, (group,) in channel_groups(network).parts.items()}
    masks = {
        group: rng.random(len(r.order)) < 0.6 for group, r in by_magnitude(network).channels.items()
    }
    silenced = {network.graph.droppable_blocks()[block][-1].branch for block in dropped}

    def masked(name, maps):
        return 0 * maps if name in silenced else maps * masks.get(group_of.get(name), 1)

    smaller = pruned(
        network,
        PruningPlan({group: np.flatnonzero(mask) for group, mask in masks.items()}, dropped),
    )
    ours, expected = jax.jit(lambda x: (smaller(x), network(x, masked)))(random_images())
    np.testing.assert_allclose(ours, expected, atol=1e-5)
    assert smaller.parameters() < network.parameters() / 2


@pytest.mark.parametrize("budget", ["macs", "parameters"])
@pytest.mark.parametrize("share", [0.1, 0.45, 0.7])
def test_a_cut_just_meets_its_budget_in_multiples_of_16(resnet, budget, share):
    network = resnet.network
    limit = (1 - share) * resnet.cost(budget)
    smaller = pruned(network, plan_pruning(resnet, by_magnitude(network), budget, limit))
    assert 0.7 * limit < Model(smaller, resnet.card).cost(budget) <= limit
    assert all(
        weight.shape[2] % 16 == 0 for name, (weight, _) in smaller.arrays.items() if name != "stem"
    )


def test_the_least_cost_is_where_cutting_ends(resnet):
    network = resnet.network
    smallest = pruned(network, plan_pruning(resnet, by_magnitude(network), "macs", 0))
    assert Model(smallest, resnet.card).macs == least_cost(resnet, "macs")


def test_copied_channels_are_found_and_reconstruction_restores_them(resnet, colour_images):
    name, arrays = "stage1.0.conv1", resnet.network.arrays
    arrays[name] = tuple(
        np.concatenate([x[..., :16], 3 * x[..., :16]], axis=-1) for x in arrays[name]
    )
    model = Model(ConvNet(resnet.network.graph, arrays), resnet.card)
    importance = by_fisher(model, colour_images, seed=0)
    order, saliencies = importance.channels[name]
    assert saliencies[16:].sum() < 1e-3 * saliencies[:16].sum()
    assert (
        list(importance.blocks(())) == ["stage1.1.conv3"]
        and importance.blocks(())["stage1.1.conv3"] > 0
    )

    plan, exact = PruningPlan({name: np.sort(order[:16])}), model.logits(colour_images)
    networks = pruned(model.network, plan), reconstructed(model, plan, colour_images, ())
    plain, refitted = (
        np.square(Model(n, model.card).logits(colour_images) - exact).mean() for n in networks
    )
    assert refitted < plain / 100


def test_with_many_rows_a_refit_is_least_squares():
    rng = np.random.default_rng(0)
    x, residual, matrix = (
        rng.normal(1, 1, shape).astype(np.float32) for shape in ((4000, 6), (4000, 3), (6, 3))
    )
    target = x @ matrix + residual + rng.normal(size=residual.shape).astype(np.float32)
    oracle = LinearRegression().fit(x, target - residual)
    fitted, bias = refit(
        0 * matrix, np.zeros(3, np.float32), Rows(x, residual, target), floor=-np.inf
    )
    np.testing.assert_allclose(x @ fitted + bias, oracle.predict(x), atol=0.15)


def test_a_new_head_is_scikit_learns_ridge_with_leave_one_out():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 25))
    y = x[:, :2] + rng.normal(size=(40, 2))
    oracle = RidgeCV(PENALTIES * x.var(0).mean() * len(x)).fit(x, y)
    weight, bias, left_out = ridge(x, y)
    without_first = RidgeCV([oracle.alpha_]).fit(x[1:], y[1:])
    np.testing.assert_allclose(left_out[:1], without_first.predict(x[:1]), atol=1e-6)
    np.testing.assert_allclose(x @ weight + bias, oracle.predict(x), atol=1e-6)


def test_prices_steer_a_cut_to_the_slow_layers(resnet):
    importance, limit = by_magnitude(resnet.network), 0.85 * resnet.macs

    def macs_in(stage, slow):
        prices = {name: 100 if name.startswith(slow) else 1 for name in resnet.layer_macs}
        plan = plan_pruning(resnet, importance, "macs", limit, prices)
        model = Model(pruned(resnet.network, plan), resnet.card)
        assert model.macs <= limit
        return sum(macs for name, macs in model.layer_macs.items() if name.startswith(stage))

    assert macs_in("stage1", slow="stage1") < macs_in("stage1", slow="stage2")


def test_with_equal_fisher_information_the_directions_are_principal_components():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(500, 8)) @ rng.normal(size=(8, 8)) + 3
    _, narrowing, widening, mean = Directions.of(Moments(y.mean(0), y.T @ y / len(y), np.eye(8)))
    oracle = PCA(3).fit(y)
    ours = (y - mean) @ narrowing[:, :3] @ widening[:3] + mean
    np.testing.assert_allclose(ours, oracle.inverse_transform(oracle.transform(y)), atol=1e-8)


@pytest.mark.parametrize("budget", ["macs", "parameters"])
def test_layers_of_low_rank_are_found_and_split_without_loss(resnet, colour_images, budget):
    arrays, rng = resnet.network.arrays, np.random.default_rng(0)
    names = "stage1.1.conv3", "stage2.0.conv2", "stage2.0.shortcut"
    for name in names:
        weight, bias = arrays[name]
        arrays[name] = weight[..., :16] @ rng.normal(0, 0.25, (16, len(bias))).astype("f"), bias
    model = Model(ConvNet(resnet.network.graph, arrays), resnet.card)
    limit = 0.85 * model.cost(budget)
    smaller = Model(factorised(model, colour_images, budget, limit, (), 0), model.card)
    assert smaller.cost(budget) <= limit
    assert smaller.network.arrays.keys() - arrays.keys() <= {name + BASIS for name in names}
    exact = model.logits(colour_images)
    np.testing.assert_allclose(
        onnx_logits(smaller, colour_images), exact, atol=0.01 * np.ptp(exact)
    )
