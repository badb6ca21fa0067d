"""The sidecar's entry point. The operator runs it as `python -m trainer_sidecar.sidecar`."""

import os
from pathlib import Path

from trainer_sidecar.protocol import constants
from trainer_sidecar.sidecar.install import install


def main() -> None:
    volume = Path(constants.SHARED_MOUNT)
    install(volume)

    # These imports come late, since the trainer container is waiting for `install`.
    import asyncio
    import gc
    import logging

    from trainer_sidecar.sidecar.cloud import watch_cloud
    from trainer_sidecar.sidecar.latest_report import LatestReport
    from trainer_sidecar.sidecar.peer_probe import PeerProber
    from trainer_sidecar.sidecar.relay import Relay

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    latest = LatestReport()
    prober = PeerProber(latest.set_unreachable)
    relay = Relay(os.environ[constants.OPERATOR_URL_ENV], Path(constants.CREDENTIALS_MOUNT), latest, prober)

    async def serve() -> None:
        await asyncio.gather(
            relay.run(volume / constants.SIDECAR_SOCKET),
            latest.tick_every_second(),
            watch_cloud(os.environ, latest.set_cloud),
        )

    gc.freeze()
    asyncio.run(serve())


main()
