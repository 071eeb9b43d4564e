"""The router's Prometheus series."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator

import aiohttp
from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from octavo.router.fleet import Fleet
from octavo.router.worker import Worker


class RouterMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.requests = self._counter("requests", "Ended requests. 499 is a hang-up.", "route", "status")
        self.splits = self._counter("splits", "Prompts that a prefill worker took.")
        self.retries = self._counter("retries", "Times that a request lost its worker.")

    def collect(self) -> Iterator[Metric]:
        labels = ["worker", "role"]
        ready = GaugeMetricFamily("octavo_router_worker_ready", "1 if it takes requests.", labels=labels)
        load = GaugeMetricFamily("octavo_router_worker_requests", "Its open requests.", labels=labels)
        for worker in self._fleet.workers.values():
            ready.add_metric([worker.url, worker.role], worker.ready)
            load.add_metric([worker.url, worker.role], worker.load)
        yield from (ready, load)

    async def render(self, with_workers: bool) -> bytes:
        """The workers' own series are for replicas, which nobody else can find to scrape."""
        workers = self._fleet.ready() if with_workers else []
        families: dict[str, Metric] = {}
        for worker, text in zip(workers, await asyncio.gather(*map(self._scrape, workers)), strict=True):
            for family in text_string_to_metric_families(text):
                if family.name.startswith("octavo_"):
                    merged = Metric(family.name, family.documentation, family.type)
                    families.setdefault(family.name, merged).samples += [
                        sample._replace(labels=sample.labels | {"worker": worker.url})
                        for sample in family.samples
                    ]
        return generate_latest(self._registry) + generate_latest(_Fixed(families.values()))

    async def _scrape(self, worker: Worker) -> str:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(self._fleet.settings.worker_timeout):
                async with worker.call("GET", "/metrics", {}) as response:
                    return await response.text()
        return ""

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"octavo_router_{name}", meaning, labels, registry=self._registry)


class _Fixed(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
