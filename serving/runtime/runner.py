"""The read side of a worker. It follows the update log, and the folder's new generations."""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tierserve.common.errors import TierserveError, UnavailableError
from tierserve.serving.folder.describe import describe
from tierserve.serving.folder.generations import manifest_stamp, read_manifest
from tierserve.serving.inputs.writes import parse_read
from tierserve.serving.messages import Query
from tierserve.serving.runtime.freshness import await_versions
from tierserve.serving.runtime.model import Model, Result
from tierserve.serving.runtime.tiers import Tiers, find_gpus, warn_of_no_cluster
from tierserve.serving.settings import Settings
from tierserve.tables.formats import Floats
from tierserve.tables.lookup import read

log = logging.getLogger("tierserve")
T = TypeVar("T")
POLL_S = 0.1  # how often an idle worker catches up
RETRY_S = 30  # a load may have failed for want of memory, or of a file still being copied


class Runner:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._running = threading.Lock()  # one batch at a time, and no refresh within one
        self._loading = threading.Lock()
        self._closed = threading.Event()
        self._stamp = manifest_stamp(settings.folder_path)
        self._retry_at: float | None = None  # set while the folder's current generation fails to load
        self._model: Model | None = None
        self._model = self._load()
        self._watcher = threading.Thread(
            target=_watch, args=(weakref.ref(self), self._closed), name="tierserve-watch", daemon=True
        )
        self._watcher.start()

    def predict_many(self, queries: Sequence[Query]) -> list[Result]:
        try:
            refused = await_versions(queries, lambda: self._at_latest(lambda model: model.tiers.view.version))
            rest = [query for number, query in enumerate(queries) if number not in refused]
            results = iter(self._at_latest(lambda model: model.predict_many(rest)))
        except TierserveError as error:
            return [error] * len(queries)
        return [refused.get(number) or next(results) for number in range(len(queries))]

    def check(self) -> None:
        """Raise unless predictions work."""
        self._at_latest(Model.try_example)

    def read(self, table: Any, ids: Any) -> Floats:
        return self._at_latest(lambda model: read(model.tiers.view, *parse_read(model.manifest, table, ids)))

    def describe(self) -> dict[str, Any]:
        return self._at_latest(lambda model: describe(model.manifest, model.tiers.view.version))

    def counters(self) -> dict[str, Any]:
        model = self._open_model()
        view, ssd = model.tiers.view, model.tiers.host.ssd
        return {
            "batches": model.batches,
            "examples": model.examples,
            "ssd_hits": ssd.hits if ssd else 0,
            "ssd_reads": ssd.reads if ssd else 0,
            "submodule_seconds": dict(model.seconds),
            "version": view.version,
            "version_age_s": max(0.0, time.time() - view.time) if view.time else 0.0,
        }

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        with self._running:
            self._model = None

    def _open_model(self) -> Model:
        if self._model is None:
            raise UnavailableError("This Predictor is closed. Make a new one.")
        return self._model

    def _at_latest(self, use: Callable[[Model], T], may_wait: bool = True) -> T:
        """Use the model at the latest version, with no other thread in it."""
        with self._running:
            model = self._open_model()
            model.tiers.refresh()
            view = model.tiers.view
            acknowledged = view.head.version
            if acknowledged <= view.version or not may_wait:
                return use(model)
        # That write went to another export. If it is a newer one, this one is no longer good enough.
        self._follow_folder()
        with self._running:
            if self._retry_at is None:  # if it is an older one, as during a deploy, the version must not fall
                view = self._open_model().tiers.view
                view.version = max(view.version, acknowledged)
        return self._at_latest(use, may_wait=False)

    def _follow_folder(self, retry: bool = False) -> None:
        with self._loading:
            stamp = manifest_stamp(self._settings.folder_path)
            if stamp == self._stamp and not retry:
                return
            self._stamp = stamp
            try:
                model = self._load()
            except Exception as error:  # whatever is wrong with the new generation, the old one works
                log.warning("A new generation can't be loaded, so the former one is still served: %s", error)
                self._retry_at = time.monotonic() + RETRY_S
                return
            with self._running:
                _carry_counters(self._open_model(), model)
                self._model, self._retry_at = model, None

    def _load(self) -> Model:
        manifest, former = read_manifest(self._settings.folder_path), self._model
        if former and former.tiers.suits(manifest):
            tiers, exclusive = former.tiers, self._running
        else:
            same_gpus = former and former.manifest.gpus == manifest.gpus
            devices = (
                former.tiers.devices
                if former and same_gpus
                else find_gpus(manifest.gpus, self._settings.require_gpu)
            )
            warn_of_no_cluster(manifest, self._settings)
            tiers, exclusive = Tiers(manifest, self._settings, devices), threading.Lock()
        model = Model(manifest, tiers, self._settings.thread_count)
        with exclusive:
            model.try_example()
        model.seconds.clear()
        return model

    def _catch_up(self) -> None:
        self._follow_folder(retry=self._retry_at is not None and time.monotonic() > self._retry_at)
        with contextlib.suppress(TierserveError):  # the next request reports it
            self._at_latest(lambda _: None)


def _carry_counters(old: Model, new: Model) -> None:
    new.batches, new.examples = old.batches, old.examples
    new.seconds.update(old.seconds)
    before, after = old.tiers.host.ssd, new.tiers.host.ssd
    if before and after:
        after.hits, after.reads = before.hits, before.reads


def _watch(reference: "weakref.ref[Runner]", closed: threading.Event) -> None:
    while not closed.wait(POLL_S) and (runner := reference()):
        runner._catch_up()
        del runner
