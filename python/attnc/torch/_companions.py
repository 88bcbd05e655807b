"""Loads attnc's rules for a part of torch when torch loads that part.

Those parts take seconds to import, and some need packages that may be missing.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_COMPANIONS = {
    "torch.distributed.tensor": "attnc.torch._dtensor",
    "torch.nested._internal.ops": "attnc.torch._jagged",
    "torch.nn.attention.bias": "attnc.torch._causal_bias",
    "torch.utils.flop_counter": "attnc.torch._flops",
    "torch.onnx._internal.exporter._torchlib.ops": "attnc.torch._onnx",
}


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        importlib.import_module(_COMPANIONS[self.name])


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _COMPANIONS else None
        if not spec or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


sys.meta_path.insert(0, _Finder())
for _part in _COMPANIONS.keys() & sys.modules.keys():
    importlib.import_module(_COMPANIONS[_part])
