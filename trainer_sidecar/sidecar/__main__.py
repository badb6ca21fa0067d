import os
from pathlib import Path

from trainer_sidecar.protocol import constants
from trainer_sidecar.sidecar.install import install


def main() -> None:
    volume = Path(constants.SHARED_MOUNT)
    install(volume)

    # The trainer is waiting for the files above, and not for these imports.
    import asyncio
    import gc
    import logging

    from trainer_sidecar.sidecar.cloud import watch_cloud
    from trainer_sidecar.sidecar.latest_report import LatestReport
    from trainer_sidecar.sidecar.peer_probe import PeerProber
    from trainer_sidecar.sidecar.relay import Relay

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    bulletin = LatestReport()
    prober = PeerProber(bulletin.set_unreachable)
    relay = Relay(os.environ[constants.OPERATOR_URL_ENV], Path(constants.CREDENTIALS_MOUNT), bulletin, prober)

    async def serve() -> None:
        await asyncio.gather(
            relay.run(volume / constants.SIDECAR_SOCKET),
            bulletin.keep_time(),
            watch_cloud(os.environ, bulletin.set_cloud),
        )

    gc.freeze()
    asyncio.run(serve())


main()
