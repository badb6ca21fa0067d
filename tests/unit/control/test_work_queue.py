import asyncio

from rtj.control.work_queue import WorkQueue


def test_a_job_has_one_reconcile_at_a_time_and_a_failing_or_stuck_one_delays_no_other():
    async def scenario():
        queue, reconciles = WorkQueue(), []
        retried, unstuck, again = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def reconcile(key):
            reconciles.append(key)
            if key == "stuck":
                await unstuck.wait()
                if reconciles.count(key) == 2:
                    again.set()
            elif reconciles.count(key) == 1:
                raise RuntimeError("the API server is away")
            else:
                retried.set()

        queue.add("stuck")
        queue.add("failing")
        queue.start(reconcile)
        await retried.wait()
        for _ in range(5):
            queue.add("stuck")
        assert reconciles.count("stuck") == 1
        unstuck.set()
        await again.wait()
        return sorted(reconciles)

    assert asyncio.run(scenario()) == ["failing", "failing", "stuck", "stuck"]
