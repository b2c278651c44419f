"""Puts the op models under any process that imports torch_npu, so that production code needs no hook for them."""

import importlib.machinery
import sys


class AfterTorchNpu:
    def find_spec(self, name, path, target=None):
        if name != "torch_npu" or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        load = spec.loader.exec_module

        def load_then_model(module):
            load(module)
            importlib.import_module("tests.standin.kernels").install()

        spec.loader.exec_module = load_then_model
        return spec


sys.meta_path.insert(0, AfterTorchNpu())
