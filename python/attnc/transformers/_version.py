"""Rejects an unsupported Transformers release at import."""

import transformers

MIN_VERSION = (4, 57)
VERSION = tuple(int(number) for number in transformers.__version__.split(".")[:2])

if VERSION < MIN_VERSION:
    raise ImportError(
        f"attnc.transformers requires Transformers {MIN_VERSION[0]}.{MIN_VERSION[1]} or later, "
        f"but {transformers.__version__} is installed"
    )
