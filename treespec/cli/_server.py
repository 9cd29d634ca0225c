"""transformers' server, with a loader that switches trees on in the model's own process."""

import socket
from collections.abc import Callable
from time import perf_counter
from typing import Any

from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader
from transformers.utils import logging

from treespec import drafters, hf

# Under the server's own logger, whose level it sets in each process.
logger = logging.get_logger("transformers.cli.treespec")


class TreeLoader(ModelLoader):
    def __init__(self, device: str, dtype: str, drafter: str | None, learns: bool) -> None:
        super().__init__(device=device, dtype=dtype)
        self.drafter, self.learns = drafter, learns

    def load_model_and_processor(self, *names: Any, **options: Any) -> Any:
        model: Any
        model, processor = super().load_model_and_processor(*names, **options)
        hf.prepack(model)
        drafter: Any = drafters.Merged() if self.learns else None
        if self.drafter is not None:
            drafter = hf.load_drafter(self.drafter, model, lookup=drafter or True)
        model.generate = _logged(hf.enable(model, drafter=drafter).generate)
        return model, processor


def _logged(generate: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any, **options: Any) -> Any:
        stats, start = hf.Stats(), perf_counter()
        try:
            return generate(*inputs, **options, stats=stats)
        finally:
            if stats.passes:
                logger.info(f"treespec: {stats._summary(perf_counter() - start)}")
            elif stats.reason:
                logger.info(f"treespec: decoded plainly, as {stats.reason}")

    return run


def serve(model: str, loader: TreeLoader, listener: socket.socket) -> None:
    """Returns when the server is stopped."""

    class TreeServe(Serve):
        def run(self, *_: Any, **__: Any) -> None:
            self.loader = loader
            super().run(listener)

    try:
        TreeServe(model)
    except RuntimeError as error:  # It is how the model's process reports any failure.
        raise ValueError(str(error)) from error
