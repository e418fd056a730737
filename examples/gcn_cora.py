"""Train an unedited PyTorch Geometric GCN on Cora with BP, DFA and `shallow`.

    python examples/gcn_cora.py cora.npz

The archive holds `x`, `y`, `edge_index`, and `train_idx`, `val_idx` and `test_idx` of the public
split. The recipe is that of Launay et al. (2020), "Direct Feedback Alignment Scales to Modern Deep
Learning Tasks and Architectures".
"""

import argparse
from statistics import mean, stdev

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv

import fa_runner

WIDTH = 16
# Their signal enters after the dropout, through B ~ U(±1) / √width.
DIRECT = {"tap_position": "input", "distribution": "uniform", "gain": WIDTH**-0.5}
RECIPES = {  # dropout, the first layer's weight decay, and the rule's options
    "BP": (0.5, 5e-4, {}),
    "DFA": (0.1, 1e-4, DIRECT),
    "shallow": (0.1, 1e-4, {}),
}


class GCN(nn.Module):
    def __init__(self, features: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.conv1 = GCNConv(features, WIDTH, cached=True)
        self.conv2 = GCNConv(WIDTH, classes, cached=True)
        self.dropout = dropout

    def forward(self, graph: Data) -> Tensor:
        hidden = F.relu(self.conv1(graph.x, graph.edge_index))
        hidden = F.dropout(hidden, self.dropout, self.training)
        return F.log_softmax(self.conv2(hidden, graph.edge_index), dim=1)


def load(path: str) -> Data:
    with np.load(path) as archive:
        graph = Data(**{name: torch.from_numpy(array) for name, array in archive.items()})
    graph.x = F.normalize(graph.x.float(), p=1)
    return graph


def train(graph: Data, mode: str, seed: int, epochs: int) -> float:
    """The test accuracy, in percent, at the epoch with the best validation accuracy."""
    dropout, decay, options = RECIPES[mode]
    torch.manual_seed(seed)
    model = GCN(graph.num_features, int(graph.y.max()) + 1, dropout)
    fa_runner.attach(model, mode, example=graph, seed=seed, **options)
    first = {"params": model.conv1.parameters(), "weight_decay": decay}
    optimizer = torch.optim.Adam([first, {"params": model.conv2.parameters()}], lr=0.01)
    scores = []
    for _ in range(epochs):
        optimizer.zero_grad()
        output = model.train()(graph)
        F.nll_loss(output[graph.train_idx], graph.y[graph.train_idx]).backward()
        optimizer.step()
        with torch.no_grad():
            right = (model.eval()(graph).argmax(1) == graph.y).float()
        scores.append((right[graph.val_idx].mean().item(), right[graph.test_idx].mean().item()))
    return 100 * max(scores, key=lambda score: score[0])[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="of cora.npz")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=250)
    given = parser.parse_args()
    if min(given.seeds, given.epochs) < 1:
        parser.error("--seeds and --epochs must be 1 or more")
    try:
        graph = load(given.path)
    except OSError as error:
        parser.error(str(error))
    for mode in RECIPES:
        scores = [train(graph, mode, seed, given.epochs) for seed in range(given.seeds)]
        spread = f" ± {stdev(scores):.1f}" if len(scores) > 1 else ""
        print(f"{mode:8} {mean(scores):.1f}{spread}", flush=True)


if __name__ == "__main__":
    main()
