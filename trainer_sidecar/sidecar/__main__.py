import os
from pathlib import Path

from trainer_sidecar.protocol import places
from trainer_sidecar.sidecar.install import install


def main() -> None:
    volume = Path(places.SHARED_MOUNT)
    install(volume)

    # The trainer is waiting for the files above, and not for these imports.
    import asyncio
    import gc
    import logging

    from trainer_sidecar.sidecar.bulletin import Bulletin
    from trainer_sidecar.sidecar.cloud.watch import watch_cloud
    from trainer_sidecar.sidecar.prober import Prober
    from trainer_sidecar.sidecar.relay import Relay

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    bulletin = Bulletin()
    prober = Prober(bulletin.set_unreachable)
    relay = Relay(os.environ[places.OPERATOR_URL_ENV], Path(places.CREDENTIALS_MOUNT), bulletin, prober)

    async def serve() -> None:
        await asyncio.gather(
            relay.run(volume / places.SIDECAR_SOCKET), bulletin.keep_time(), watch_cloud(os.environ, bulletin.set_cloud)
        )

    gc.freeze()
    asyncio.run(serve())


main()
