"""Measures Lightning's `Trainer.fit`."""

import os
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback

from joulemesh.api import launchers
from joulemesh.callbacks.training import Counter, Training

if TYPE_CHECKING:
    from joulemesh.api.results import RunReport


class EnergyCallback(Callback):  # type: ignore[misc]
    """`Trainer(callbacks=[EnergyCallback()])`. Other keywords are `joulemesh.measure`'s."""

    def __init__(
        self, name: str | None = None, *, work: Counter | None = None, **options: Any
    ) -> None:
        self._training = Training(name, work, options, lambda _unit: self._replicas)
        self._replicas = 1.0
        self._logged_step = 0

    @property
    def report(self) -> "RunReport | None":
        """Of the last training, on rank 0."""
        return self._training.report

    def on_train_start(self, trainer: Any, *_: object) -> None:
        # Two callbacks would count each batch twice, so the last one measures.
        if self is not [each for each in trainer.callbacks if isinstance(each, EnergyCallback)][-1]:
            return
        # Ranks that split a model get the same batch.
        sampled = trainer.distributed_sampler_kwargs or {}
        self._replicas = trainer.world_size / sampled.get("num_replicas", trainer.world_size)
        self._logged_step = trainer.global_step
        self._training.begin(_rank(trainer))

    def on_train_batch_end(
        self, trainer: Any, module: object, outputs: object, batch: object, *_: object
    ) -> None:
        self._training.count(batch)
        every = trainer.log_every_n_steps
        if trainer.is_global_zero and every and trainer.global_step >= self._logged_step + every:
            self._logged_step = trainer.global_step
            _log(trainer, self._training.figures())

    def on_validation_start(self, *_: object) -> None:
        self._training.switch(evaluating=True)

    def on_validation_batch_end(
        self, trainer: Any, module: object, outputs: object, batch: object, *_: object, **__: object
    ) -> None:
        self._training.count(batch)

    def on_validation_end(self, *_: object) -> None:
        self._training.switch(evaluating=False)

    def on_train_end(self, trainer: Any, *_: object) -> None:
        figures = self._training.figures()
        self._training.end()
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            _log(trainer, self._training.last_figures() or figures)

    def on_exception(self, trainer: Any, module: object, exception: BaseException) -> None:
        self._training.end(exception)


def _rank(trainer: Any) -> launchers.Rank | None:
    """Where Lightning starts the ranks itself, no variable tells that they belong together."""
    if trainer.world_size == 1:
        return None
    launch = trainer.strategy.broadcast(os.urandom(8).hex())
    if (rank := launchers.own_rank()).of_step:
        return rank
    return launchers.Rank(trainer.global_rank, trainer.world_size, launch)


def _log(trainer: Any, figures: dict[str, float]) -> None:
    for logger in trainer.loggers if figures else ():
        logger.log_metrics(figures, step=trainer.global_step)
