import asyncio

from app.api.middleware.admission import Pacer


async def test_a_burst_starts_a_few_at_a_time_and_another_key_overtakes_it():
    pacer, started = Pacer(), []

    async def request(lane):
        await pacer.wait(lane, 0)
        started.append(lane)

    tasks = [asyncio.create_task(request(lane)) for lane in ["loud"] * 1000 + ["quiet"]]
    await asyncio.sleep(0)
    assert 0 < len(started) < 10
    tasks.pop(500).cancel()
    await asyncio.gather(*tasks)
    assert started.index("quiet") < 10
