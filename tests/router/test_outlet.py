import asyncio

import uvicorn

from router.outlet import Outlet


async def test_a_write_that_would_wait_sends_nothing():
    accepted, is_full = [], asyncio.Event()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        outlet = Outlet(send)
        while outlet.write_at_once(data := b"<%d>" % len(accepted) + b"." * 50_000):
            accepted.append(data)
        is_full.set()
        await outlet.write(b"<end>", more=False)

    server = uvicorn.Server(uvicorn.Config(app, port=0, lifespan="off", log_config=None))
    server.config.load()
    server.lifespan = server.config.lifespan_class(server.config)
    await server.startup()
    try:
        async with asyncio.timeout(20):
            reader, writer = await asyncio.open_connection(*server.servers[0].sockets[0].getsockname())
            writer.write(b"GET / HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n")
            await is_full.wait()
            body = await reader.read()
            writer.close()
    finally:
        await server.shutdown()
    assert accepted
    assert (body.count(b"<"), accepted[-1] in body, b"<end>" in body) == (len(accepted) + 1, True, True)
