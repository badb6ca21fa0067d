import asyncio
import functools


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


async def until(condition):
    while not (value := condition()):
        await asyncio.sleep(0.002)
    return value
