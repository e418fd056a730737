"""Lets the suite's thousands of commands share the slow, repeated parts of Hydra's work.

Only compositions from this repository's own folders are kept, since tests edit any others.
"""

import copy
import dataclasses
import functools
from pathlib import Path

import omegaconf.base
from hydra._internal import config_loader_impl as loader
from hydra._internal.defaults_list import Overrides

ROOT = Path(__file__).parents[1]
_create = loader.create_defaults_list
_compose = loader.ConfigLoaderImpl._compose_config_from_defaults_list
_lists, _configs = {}, {}


def _fixed_folders(repo):
    folders = tuple(it.path for it in repo.get_sources() if it.scheme() in ("yaml", "file"))
    return folders if all(Path(folder).is_relative_to(ROOT) for folder in folders) else None


def _defaults_list(repo, overrides_list, **options):
    if not (folders := _fixed_folders(repo)):
        return _create(repo, overrides_list=overrides_list, **options)
    values = Overrides(repo, overrides_list).config_overrides
    groups = [it for it in overrides_list if not (it in values or it.is_sweep_override())]
    key = folders, repr(options), *(it.input_line for it in groups)
    if key not in _lists:
        _lists[key] = _create(repo, overrides_list=overrides_list, **options)
        _configs[id(_lists[key].defaults)] = None
    return dataclasses.replace(_lists[key], config_overrides=values)


def _composed(self, defaults, repo):
    if id(defaults) not in _configs:
        return _compose(self, defaults, repo)
    if _configs[id(defaults)] is None:
        _configs[id(defaults)] = _compose(self, defaults, repo)
    return copy.deepcopy(_configs[id(defaults)])


def install():
    loader.create_defaults_list = _defaults_list
    loader.ConfigLoaderImpl._compose_config_from_defaults_list = _composed
    omegaconf.base.parse = functools.cache(omegaconf.base.parse)
