"""pandas' nullable columns, which NumPy would turn into objects."""

import sys
from typing import Any

import numpy as np


def plain_numbers(value: Any) -> Any:
    """Nullable numbers in their NumPy type, or as floats with NaN if some are missing. Anything else as it is."""
    pandas = sys.modules.get("pandas")
    if not pandas or not isinstance(
        value, pandas.DataFrame | pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray
    ):
        return value
    given = list(value.dtypes) if isinstance(value, pandas.DataFrame) else [value.dtype]
    dtypes = [getattr(each, "numpy_dtype", each) for each in given]
    are_numbers = all(isinstance(each, np.dtype) and each.kind in "biuf" for each in dtypes)
    if not are_numbers or all(isinstance(each, np.dtype) for each in given):
        return value
    dtype = np.result_type(*set(dtypes))
    if not np.asarray(value.isna()).any():
        return value.to_numpy(dtype)
    return value.to_numpy(dtype if dtype.kind == "f" else np.float64, na_value=np.nan)
