"""How many files are decoded at once."""

import asyncio
import os

from sglang_mm_resident._vision.budget import Budget


def test_a_burst_of_small_images_starts_in_order_and_leaves_cores_free():
    async def burst(count):
        budget, release, started = Budget(), asyncio.Event(), []

        async def decode(index):
            async with budget.holding(1000, clip=False):
                started.append(index)
                await release.wait()

        tasks = [asyncio.create_task(decode(index)) for index in range(count)]
        await asyncio.sleep(0)
        at_once = len(started)
        release.set()
        await asyncio.gather(*tasks)
        return at_once, started

    most = max(len(os.sched_getaffinity(0)) // 2, 4)
    assert asyncio.run(burst(3 * most)) == (most, list(range(3 * most)))
