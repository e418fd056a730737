"""The commands whose folders commit 8573b82 wrote, and the user's files that they read."""

from pathlib import Path

import numpy as np
from PIL import Image

HERE = Path(__file__).parent
SHARED = (
    *("--config-dir", str(HERE.parent / "user_conf")),
    *("epochs=2", "batch_size=400", "checkpoint_seconds=0", "alignment.every=3"),
    *("threads=1", "device=cpu", "wandb.mode=disabled"),
)
_MLP = "model.hidden=[5,4]"
COMMANDS = {
    "f3": f"mode=F3 {_MLP} dataset=npz dataset.path=rows.npz",
    "kp": f"mode=KP {_MLP} model.dropout=0.1",
    "kfac": "mode=DFA preconditioner=kfac model=cnn model.channels=[2] model.hidden=[4]",
    "muon": f"mode=DKP optimizer=muon {_MLP}",
    "conv": "mode=DRTP model=cnn model.channels=[3,3] model.hidden=[6] dataset.crop=1",
    "lstm": "mode=DFA model=lstm model.width=4",
    "resnet": "mode=noisyDFA model=resnet20 model.depth=8 model.width=1 optimizer=sgd",
    "vit": "mode=sDFA model=vit model.width=4 model.depth=2 model.heads=2 optimizer=sgd",
    "mirror": f"mode=WM {_MLP} mode.sparsity=0.5 mode.mirror_samples=8 optimizer=rmsprop",
    "regression": f"mode=brSF {_MLP} dataset=npz dataset.path=amounts.npz val_fraction=0",
    "own_code": "mode=FA model=troubled dataset=blobs",
    "images": f"mode=BP model=mlp {_MLP} dataset=folder dataset.path=images",
    "streamed": f"mode=shallow model=mlp {_MLP} dataset=folder dataset.path=images "
    "dataset.memory_limit_mb=0 dataset.workers=0",
}
# Configs whose folders must keep their names.
NAMED = [
    "-m mode=BP,FA,DFA,sDFA,DRTP,noisyDFA,uSF,frSF,brSF,KP,WM,DKP,F3,shallow "
    "preconditioner=none,kfac",
    "-m model=mlp,cnn,topology,lenet,resnet20,resnet56,vit,lstm,torchvision",
    "-m dataset=digits,mnist,fashion_mnist,cifar10,cifar100,synth_regression,synth_classification "
    "mode=DFA,DRTP",
    "-m dataset=npz,folder dataset.path=mine",
    "-m optimizer=adam,adamw,sgd,nag,rmsprop,muon",
    "-m scheduler=linear,constant,cosine,multistep",
    "model=custom model._target_=nets.Mine +model.width=3 dataset=custom dataset._target_=a.b",
    "mode=FA mode.layers={fc1:DRTP} mode.taps=[act1] mode.seed=3 loss=bce precision=bf16",
    *(
        f"experiment={preset} mode=DRTP"
        for preset in (
            *("best_cifar10", "best_mnist", "biotorch_cifar10", "biotorch_mnist", "drtp_cifar10"),
            *("drtp_cifar10_conv", "drtp_cifar10_short", "drtp_mnist", "drtp_mnist_conv"),
            *("drtp_mnist_conv_frozen", "drtp_mnist_fc2", "drtp_synthetic", "kfac_mnist"),
        )
    ),
    "experiment=photonic_mnist",
]


def write_data(folder):
    """By arithmetic, so that no library's random stream decides a fingerprint."""
    numbers = (np.arange(900 * 6).reshape(900, 6) ** 2 % 251).astype(np.float32)
    np.savez(folder / "rows.npz", x=numbers, y=(numbers[:, 0] // 84).astype(int))
    np.savez(folder / "amounts.npz", x=numbers, y=numbers[:, :2] / 256 + 0.5)
    for index, pixels in enumerate(numbers.reshape(-1, 3, 3, 3)[:30].astype(np.uint8)):
        (folder / "images" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "images" / "ab"[index % 2] / f"{index}.bmp")
