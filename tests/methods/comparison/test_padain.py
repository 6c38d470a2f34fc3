import pytest
import torch
from torch import nn
from torch.nn import functional

from promea.methods.comparison.padain import permute_styles
from tests.methods.comparison.support import assert_same_loss, create_method_and_batch


def test_permute_styles_exchanges_mean_and_std():
    maps = torch.tensor([[-1.0, 1, 3], [16, 10, 4]]).view(2, 1, 1, 3)
    permuted = permute_styles(maps, torch.tensor([1, 0]), torch.tensor(True))
    torch.testing.assert_close(permuted.flatten(), torch.tensor([4.0, 10, 16, 3, 1, -1]))


@pytest.mark.parametrize("compiled", [False, True])
def test_loss_and_gradient_match_forward_hooks_on_selected_convolutions(shapes, compiled):
    method, batch = create_method_and_batch(shapes, "padain")
    layers = [module for module in method.network.modules() if isinstance(module, nn.Conv2d)]
    selected_indices = [0, 2, 5]
    batch.random["apply_mask"] = torch.tensor([index in selected_indices for index in range(len(layers))])
    compute_loss = torch.compile(method.loss, backend="eager", fullgraph=True) if compiled else method.loss
    loss = compute_loss(batch)

    def permute_output(layer, inputs, maps):
        mean, std = maps.mean((2, 3), keepdim=True), (maps.var((2, 3), keepdim=True) + 1e-5).sqrt()
        permutation = batch.random["permutation"][layers.index(layer)]
        return (maps - mean) / std * std[permutation].detach() + mean[permutation].detach()

    for index in selected_indices:
        layers[index].register_forward_hook(permute_output)
    expected = functional.cross_entropy(method.network(method.inputs(batch)), batch.labels)
    assert_same_loss(loss, expected, [layers[0].weight])


def test_phase_and_draw_select_each_layer_independently(shapes):
    method, _ = create_method_and_batch(shapes, "padain", options={"probability": 0.1})
    masks = torch.stack(
        [method.draw(2)["apply_mask"] & method.phase(step, 4000) for step in range(4000)]
    ).float()
    torch.testing.assert_close(masks.mean(0), torch.full_like(masks[0], 0.1), atol=0.02, rtol=0)
    torch.testing.assert_close(masks.T.corrcoef(), torch.eye(masks.shape[1]), atol=0.06, rtol=0)
