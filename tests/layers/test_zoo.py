"""Models of other libraries, unedited: with B = W, FA is backprop, and with another B it is not."""

import copy
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from nets import gradients, randomised
from torch.nn import functional as F
from torchvision import models

import fa_runner
from fa_runner.layers.calls import tensors_in

pytestmark = pytest.mark.filterwarnings("ignore:.* no tap of their own")


def torchvision(name, size, **options):
    return lambda: models.get_model(name, num_classes=4, **options), size


def timm(name, size, **options):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=4, **options), size


def swin(**options):
    return lambda: models.SwinTransformer(
        [4, 4], 8, [2, 1], [2, 2], [2, 2], num_classes=4, **options
    ), 16


V2 = models.swin_transformer
SMALL = {
    "swin": swin(),
    "swin v2": swin(block=V2.SwinTransformerBlockV2, downsample_layer=V2.PatchMergingV2),
}
ZOO = {
    "alexnet": torchvision("alexnet", 63),
    "convnext": torchvision("convnext_tiny", 32),
    "densenet": torchvision("densenet121", 32),
    "efficientnet": torchvision("efficientnet_b0", 32),
    "efficientnet v2": torchvision("efficientnet_v2_s", 32),
    "googlenet": torchvision("googlenet", 32, init_weights=False),
    "inception": torchvision("inception_v3", 75, aux_logits=False, init_weights=False),
    "maxvit": torchvision("maxvit_t", 224),
    "mnasnet": torchvision("mnasnet0_5", 32),
    "mobilenet v2": torchvision("mobilenet_v2", 32),
    "mobilenet v3": torchvision("mobilenet_v3_small", 32),
    "regnet": torchvision("regnet_y_400mf", 32),
    "resnet": torchvision("resnet18", 32),
    "resnext": torchvision("resnext50_32x4d", 32),
    "shufflenet": torchvision("shufflenet_v2_x0_5", 32),
    "squeezenet": torchvision("squeezenet1_1", 32),
    "swin_t": torchvision("swin_t", 32),
    "swin_v2_t": torchvision("swin_v2_t", 32),
    "vgg": torchvision("vgg11", 32),
    "vit": torchvision("vit_b_32", 64, image_size=64),
    "wide resnet": torchvision("wide_resnet50_2", 32),
    "tf_efficientnet": timm("tf_efficientnet_b0", 33),
    "tf_mobilenetv3": timm("tf_mobilenetv3_small_075", 33),
    "nfnet": timm("dm_nfnet_f0", 32),
    "nf_resnet": timm("nf_resnet26", 32),
    "beit": timm("beit_base_patch16_224", 32, img_size=32, depth=2),
}


def awake(model):
    """Many models start with zeros that would hide a branch from the gradient."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-3:
                parameter.normal_(0, 0.1)
    return model.double()


def assert_reached(model, x, y):
    def loss(output, y):
        return sum(F.cross_entropy(logits, y) for logits in tensors_in(output))

    def seeded():
        torch.manual_seed(1)
        return gradients(model, None, x, y, loss)

    def gap(found):
        differences = (found[name] - true for name, true in backprop.items())
        return norm(differences) / norm(backprop.values())

    backprop = seeded()
    rule = fa_runner.attach(model, "FA", example=x)
    assert not any("backprop" in wire.signal for wire in rule.wiring)
    assert gap(seeded()) > 1e-2
    for layer in rule.plan.layers:
        rule.feedback[layer.name].copy_(layer.weight.detach())
    assert gap(seeded()) < 1e-8


def norm(tensors):
    return sum(tensor.square().sum() for tensor in tensors).sqrt()


@pytest.mark.parametrize("name", [*SMALL, *(pytest.param(n, marks=pytest.mark.zoo) for n in ZOO)])
def test_an_image_model(name):
    build, size = (SMALL | ZOO)[name]
    assert_reached(awake(build()), torch.randn(2, 3, size, size).double(), torch.arange(2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_graph_convolutional_network():
    geometric = pytest.importorskip("torch_geometric.nn")
    model, x = randomised(geometric.GCN(6, 8, 3, 4)), torch.randn(9, 6).double()
    graph, y = (x, torch.randint(9, (2, 20))), torch.randint(4, (9,))
    assert_reached(copy.deepcopy(model), graph, y)
    assert list(fa_runner.attach(model, "DFA", example=graph).feedback) == [
        "convs.1:input",
        "convs.2:input",
    ]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_cora_example_learns_a_graph_of_two_communities(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch_geometric")
    y, nodes = np.arange(30) % 2, np.arange(30)
    splits = {f"{name}_idx": nodes[i::3] for i, name in enumerate(("train", "val", "test"))}
    edges = np.stack([nodes, (nodes + 2) % 30])
    np.savez(tmp_path / "graph.npz", x=np.eye(2)[y], y=y, edge_index=edges, **splits)
    script = Path(__file__).parents[2] / "examples" / "gcn_cora.py"
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "graph.npz"), "--seeds=1", "--epochs=30"])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.split() == ["BP", "100.0", "DFA", "100.0", "shallow", "100.0"]
