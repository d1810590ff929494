"""A network's only way out: `python -m tests.system.connect.bridge in|out FOLDER PORT...`.

The half that is `in` the namespace listens on each port, and passes connections to a Unix socket.
The other takes them from there to the same port outside. Nothing can go the other way.
"""

import asyncio
import contextlib
import sys
from functools import partial


async def pipe(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)


async def carry(connect, reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        far_reader, far = await connect()
        await asyncio.gather(pipe(reader, far), pipe(far_reader, writer))


async def main(side, folder, *ports):
    for port in ports:
        path = f"{folder}/{port}.sock"
        if side == "in":
            onward = partial(carry, partial(asyncio.open_unix_connection, path))
            await asyncio.start_server(onward, "127.0.0.1", port)
        else:
            onward = partial(carry, partial(asyncio.open_connection, "127.0.0.1", port))
            await asyncio.start_unix_server(onward, path)
    print("ready", flush=True)
    await asyncio.Event().wait()


asyncio.run(main(*sys.argv[1:]))
