import asyncio
import gc
import weakref

from rtj.control import process_tuning


def test_cycles_are_collected_however_few_objects_they_hold():
    class Connection:
        def __init__(self):
            self.protocol = self

    async def scenario():
        closed = weakref.ref(Connection())
        assert closed() is not None
        sweeping = asyncio.create_task(process_tuning.collect_garbage_forever())
        await asyncio.sleep(0)
        sweeping.cancel()
        return closed()

    gc.disable()
    try:
        assert asyncio.run(scenario()) is None
    finally:
        gc.enable()
