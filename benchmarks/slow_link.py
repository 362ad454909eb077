"""`slow_link.py PORT TARGET SECONDS`: a loopback proxy that delays what is sent to the target."""

import asyncio
import sys

import uvloop

port, target, delay = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])


async def pipe(reader, writer, delay):
    while data := await reader.read(2**20):
        if delay:
            await asyncio.sleep(delay)
        writer.write(data)
    writer.close()


async def connect(from_client, to_client):
    from_server, to_server = await asyncio.open_connection("127.0.0.1", target)
    await asyncio.gather(pipe(from_client, to_server, delay), pipe(from_server, to_client, 0))


async def serve():
    await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()


uvloop.run(serve())
