"""Plain `nn.Module`s that know nothing of the rules. Configs name them by these paths."""

from fa_runner.models.published import hf, timm, torchvision_model
from fa_runner.models.sequences import gru, lstm, transformer
from fa_runner.models.sequential import cnn, hebb_cnn, lenet, mlp, small_cnn, topology, wide_cnn
from fa_runner.models.vision import resnet, vit
