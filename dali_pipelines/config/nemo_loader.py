"""The loaders of speech, made to mix, batch and seed as NeMo's Lhotse block asks."""

import secrets
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from dali_pipelines.config.nemo_batching import Buckets, Quadratic
from dali_pipelines.config.nemo_mix import Mix
from dali_pipelines.duplex.loader import DuplexLoader
from dali_pipelines.engine import migrations
from dali_pipelines.engine.placement import process_group_runs
from dali_pipelines.speech.loader import SpeechLoader
from python_ops.plan.catalog import Catalog

_RANDOM_SEEDS = ("trng", "randomized")
_Base: Any = DuplexLoader if TYPE_CHECKING else object


class _AsNemo(_Base):
    def __init__(
        self, mix: Mix, finite: bool, batching: Quadratic | Buckets | None, options: dict[str, Any]
    ) -> None:
        """A `finite` loader gives each cut once an epoch, whatever the weights."""
        self._mix, self._finite, self._batching = mix, finite, batching
        self._random_seed = options.get("seed") in _RANDOM_SEEDS
        self._seed_chosen = not self._random_seed
        self._own_seed = secrets.randbelow(2**31)
        if self._random_seed:
            options = options | {"seed": 0}
        super().__init__(list(mix.sources()), **options)

    def state_dict(self) -> dict[str, Any]:
        self._ranks()
        return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As for any loader. A random seed, and a mix that was read otherwise, are the state's."""
        saved = state_dict.get("plan") if isinstance(state_dict, Mapping) else None
        if not isinstance(saved, Mapping):
            return super().load_state_dict(state_dict)
        catalog = self._kind.dataset.catalog
        before = catalog.weights, self._options.seed, self._seed_chosen
        weights, seed = self._weights(catalog), self._options.seed
        joined = self._mix.shares([part.count for part in catalog.sources], equal=False)
        old_mix = migrations.has_old_mix(saved, weights, joined)
        if self._random_seed and type(saved.get("seed")) is int:
            seed = saved["seed"]
        self._adopt(saved["weights"] if old_mix else weights, seed, True)
        try:
            super().load_state_dict(state_dict)
        except ValueError:
            self._adopt(*before)
            raise
        if old_mix:
            warnings.warn(migrations.old_mix_warning(saved["weights"], weights), stacklevel=2)
        return None

    def _adopt(self, weights: list[float] | None, seed: int, chosen: bool) -> None:
        catalog, self._seed_chosen = self._kind.dataset.catalog, chosen
        if (catalog.weights, self._options.seed) != (weights, seed):
            catalog.weights = weights
            self._replan(seed=seed)

    def _arrange(self, catalog: Catalog) -> dict[str, Any]:
        catalog.weights = self._weights(catalog)
        for part in catalog.sources:
            if self._batching:
                self._batching.apply(part)
        return self._batching.identity if self._batching else {}

    def _weights(self, catalog: Catalog) -> list[float] | None:
        sizes = [part.count for part in catalog.sources]
        return None if self._finite else self._mix.shares(sizes, equal=True)

    def _ranks(self) -> tuple[int, int]:
        """A random seed is chosen with the ranks: anew at each call, until the first batch."""
        ranks = super()._ranks()
        if not self._seed_chosen and self._fixed_ranks is None:
            self._adopt(self._kind.dataset.catalog.weights, self._job_seed(ranks[1]), False)
        return ranks

    def _copied_attributes(self) -> dict[str, Any]:
        begun = self._seed_chosen or self._fixed_ranks is not None
        return super()._copied_attributes() | {"_seed_chosen": begun}

    def _job_seed(self, world_size: int) -> int:
        if process_group_runs():
            # The first rank to come sets it. Unlike a broadcast, this waits for nobody.
            store = torch.distributed.distributed_c10d._get_default_store()
            return int(store.compare_set("dali-pipelines/seed", "", str(self._own_seed)))
        if world_size == 1:
            return self._own_seed
        self._notices.add(
            "the config asks for a random seed, but without a process group the ranks cannot "
            "share one: using seed 0"
        )
        return 0


class NemoDuplexLoader(_AsNemo, DuplexLoader):
    pass


class NemoSpeechLoader(_AsNemo, SpeechLoader):
    pass
