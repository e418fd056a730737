"""Plain `nn.Module`s that know nothing of the rules. Configs name them by these paths."""

from fa_runner.models.published.from_timm import timm
from fa_runner.models.published.from_torchvision import torchvision_model
from fa_runner.models.published.from_transformers import hf
from fa_runner.models.residual_mlp import resmlp
from fa_runner.models.sequences import gru, lstm, transformer
from fa_runner.models.sequential import cnn, hebb_cnn, lenet, mlp, small_cnn, topology, wide_cnn
from fa_runner.models.vision import resnet, vit
