import asyncio

from router.fair_queue import FairQueue, FairSemaphore, LoopPacer


async def served_order(jobs, cancelled=()):
    semaphore = FairSemaphore(1)
    order = []

    async def run(name, delay):
        await semaphore.acquire(name[0], delay=delay)
        order.append(name)
        semaphore.release()

    await semaphore.acquire("holder")
    tasks = {name: asyncio.create_task(run(name, delay)) for name, delay in jobs.items()}
    await asyncio.sleep(0)
    semaphore.release()
    for name in cancelled:
        tasks[name].cancel()
    await asyncio.wait(tasks.values(), timeout=5)
    return order


async def test_tenants_are_served_round_robin_and_a_short_job_passes_its_tenants_long_ones():
    assert await served_order({"a1": 9, "a2": 9, "a3": 0, "b1": 9}) == ["a3", "b1", "a1", "a2"]


async def test_a_cancelled_waiter_holds_nothing_even_if_it_had_just_been_granted():
    assert await served_order({"a1": 0, "a2": 0, "a3": 0}, cancelled=["a1", "a2"]) == ["a3"]


async def test_a_queue_keeps_each_tenants_order_and_lets_another_pass():
    queue = FairQueue()
    for item in ("a1", "a2", "a3", "b1", "b2"):
        queue.put(item[0], item)
    assert [await queue.get() for _ in range(5)] == ["a1", "b1", "a2", "b2", "a3"]


async def test_work_for_an_admitted_request_passes_a_flood_of_new_ones():
    pacer = LoopPacer()
    order = []

    async def run(is_new):
        await pacer.wait("a", is_new=is_new)
        order.append(is_new)

    await asyncio.gather(*map(run, [True] * 1000 + [False]))
    assert order.index(False) < 20


async def test_the_loop_runs_during_a_burst_and_another_tenant_passes_it():
    pacer = LoopPacer()
    order = []

    async def run(tenant):
        await pacer.wait(tenant)
        order.append(tenant)

    tasks = [asyncio.create_task(run(tenant)) for tenant in ["a"] * 1000 + ["b"]]
    await asyncio.sleep(0)
    assert len(order) < 20
    await asyncio.gather(*tasks)
    assert order.index("b") < 20
