"""The public names, which are also those that pickles hold."""

import io
import pickle

import ferrostat.torch as ft
import pytest
import torch
from torch import nn

DEFINITIONS = [
    (module, name) for module in (ft, ft.distributed) for name in module.__all__ if name != "distributed"
]


@pytest.mark.parametrize(("module", "name"), DEFINITIONS)
def test_a_pickle_holds_the_public_path(module: object, name: str) -> None:
    data = pickle.dumps(getattr(module, name), 0)
    assert data.decode().startswith(f"c{module.__name__}\n{name}\n")
    assert pickle.loads(data) is getattr(module, name)


def test_a_saved_model_holds_no_private_path() -> None:
    model, file = nn.Sequential(ft.BatchNorm1d(4, activation="relu"), ft.SyncBatchNorm(4)), io.BytesIO()
    model(torch.randn(9, 4))
    torch.save(model, file)
    assert b"ferrostat.torch._" not in file.getvalue()
    file.seek(0)
    assert repr(torch.load(file, weights_only=False)) == repr(model)


def test_a_patch_has_a_public_type() -> None:
    with ft.patch() as patch:
        assert type(patch) is ft.Patch
