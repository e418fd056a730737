"""The learning rules, as mathematics alone."""

from fa_runner.rules.auglocal import AugLocal
from fa_runner.rules.backprop import BP
from fa_runner.rules.base import Batch
from fa_runner.rules.cwcomp import CwComp
from fa_runner.rules.dfa import DFA
from fa_runner.rules.dkp import DKP
from fa_runner.rules.drtp import DRTP
from fa_runner.rules.equilibrium import EP
from fa_runner.rules.error_pc import EPC
from fa_runner.rules.f3 import F3
from fa_runner.rules.fa import FA
from fa_runner.rules.fdfa import FDFA
from fa_runner.rules.forward_forward import FF
from fa_runner.rules.kolen_pollack import KP
from fa_runner.rules.local import Local
from fa_runner.rules.mezo import MeZO
from fa_runner.rules.ndfa import NDFA
from fa_runner.rules.node_perturbation import NP
from fa_runner.rules.noisy_dfa import NoisyDFA
from fa_runner.rules.pass_rule import Block, Network, Product, Trace
from fa_runner.rules.pcalm import PCALM
from fa_runner.rules.pepita import PEPITA
from fa_runner.rules.predictive_coding import PC
from fa_runner.rules.predsim import PredSim
from fa_runner.rules.shallow import Shallow
from fa_runner.rules.sign_dfa import SDFA
from fa_runner.rules.sign_symmetry import BRSF, FRSF, USF
from fa_runner.rules.soft_hebb import SoftHebb
from fa_runner.rules.tap_rule import Site, Visit
from fa_runner.rules.target_propagation import DTP
from fa_runner.rules.weight_mirror import WM
