"""The public names, which are also those that pickles and messages hold, and the version."""

import pickle
import subprocess
import sys
from typing import Any

import ferrostat
import numpy as np
import pytest
from ferrostat import _abi


def test_a_pickle_holds_the_public_path(layer: Any) -> None:
    for name in layer.module.__all__:
        definition = getattr(layer.module, name)
        is_shared = name in ("Gradients", "Saved", "TopK")
        home = "ferrostat.numpy" if is_shared else layer.module.__name__
        data = pickle.dumps(definition, 0)
        assert data.decode().startswith(f"c{home}\n{name}\n")
        assert pickle.loads(data) is definition


def test_results_have_public_types(layer: Any) -> None:
    module, x = layer.module, layer.put(np.eye(3))
    y, saved = module.batch_norm(x, training=True, return_saved=True)
    results = (module.topk(x, 1), saved, module.batch_norm_backward(y, saved))
    assert tuple(map(type, results)) == (module.TopK, module.Saved, module.Gradients)
    assert b"ferrostat._" not in pickle.dumps(results)


def test_a_wrong_keyword_names_the_function(layer: Any) -> None:
    with pytest.raises(TypeError, match=r"^quantile\(\) got an unexpected keyword"):
        layer.quantile(np.eye(3), 0.5, dim=0)


def test_the_version_is_the_librarys() -> None:
    number = _abi.library.ferrostat_version()
    assert ferrostat.__version__ == f"{number // 1_000_000}.{number // 1000 % 1000}.{number % 1000}"
    printed = subprocess.check_output([sys.executable, "-m", "ferrostat", "--version"], text=True)
    assert printed == f"ferrostat {ferrostat.__version__}\n"
