"""Plain `nn.Module`s that know nothing of the rules. Configs name them by these paths."""

from fa_runner.models.causal import transformer
from fa_runner.models.recurrent import gru, lstm
from fa_runner.models.residual import resnet
from fa_runner.models.stack import cnn, lenet, mlp, small_cnn, wide_cnn
from fa_runner.models.topology import topology
from fa_runner.models.vision_transformer import vit
from fa_runner.models.zoo import torchvision_model

__all__ = [
    "cnn",
    "gru",
    "lenet",
    "lstm",
    "mlp",
    "resnet",
    "small_cnn",
    "topology",
    "torchvision_model",
    "transformer",
    "vit",
    "wide_cnn",
]
