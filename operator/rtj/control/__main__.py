"""Runs one replica of the operator."""

import asyncio
import logging
import os
import sys

import uvloop

from rtj.cluster.tables import TableError
from rtj.control import logs, process_tuning
from rtj.control.config import BadDefaultsError, OperatorConfig
from rtj.control.replica import Replica

log = logging.getLogger("rtj.control")


async def _operate(config: OperatorConfig) -> None:
    collecting = asyncio.create_task(process_tuning.collect_garbage_forever())
    await Replica(config).run()
    collecting.cancel()
    log.warning("Leadership was lost, so this replica restarts as a standby")
    # exec drops all connections and pending work. An exit would too, but the kubelet backs off longer at each restart.
    os.execv(sys.executable, sys.orig_argv)


def main() -> None:
    logs.configure()
    try:
        config = OperatorConfig.load(os.environ)
    except (TableError, BadDefaultsError) as error:
        log.critical("%s", error)
        sys.exit(1)
    process_tuning.prepare_for_many_pods()
    uvloop.run(_operate(config))  # asyncio's own TLS fills 256 KiB for each sidecar


main()
