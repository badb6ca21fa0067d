"""Watches that last for days, through the API server's restarts and a laptop's sleep."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from rtj.api.model import Json
from rtj.cli import output
from rtj.errors import RtjError
from rtj.kube.errors import ApiError, is_transient
from rtj.kube.protocol import JOBS
from rtj.kube.sync_client import SyncClient
from rtj.text import Tone

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 8.0
RENEW_SECONDS = 10  # a stalled stream looks like a quiet one, so small ones are asked for anew this often

Item = TypeVar("Item")


def again_and_again(once: Callable[[], Iterator[Item]], is_quiet: bool = False) -> Iterator[Item]:
    pause = FIRST_PAUSE_SECONDS
    while True:
        try:
            for item in once():
                pause = FIRST_PAUSE_SECONDS
                yield item
        except RtjError as error:
            if not is_transient(error):
                raise
            if pause == 4 * FIRST_PAUSE_SECONDS and not is_quiet:  # once, and not for a hiccup
                output.note("rtj: lost touch with the cluster, and keeps trying.", Tone.WARY)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        time.sleep(pause)


def versions_of(cluster: SyncClient, job: Json) -> Iterator[Json]:
    """Yield the job whenever it changes, until it is deleted."""
    name, uid = job["metadata"]["name"], job["metadata"]["uid"]

    def once() -> Iterator[Json | None]:
        try:
            yield cluster.get(cluster.within(JOBS, name))  # a watch would not tell of a deletion before it
        except ApiError as error:
            if error.code != 404:
                raise
            yield None
        for event in cluster.watch(cluster.within(JOBS), RENEW_SECONDS, fieldSelector=f"metadata.name={name}"):
            yield None if event["type"] == "DELETED" else event["object"]

    for version in again_and_again(once):
        if version is None or version["metadata"]["uid"] != uid:
            return
        if version != job:
            yield (job := version)
