"""An event loop on which each request makes as many queries as its route says."""

import asyncio
import contextlib
import queue

import asyncpg
import fastapi
import psycopg2


@contextlib.asynccontextmanager
async def lifespan(application):
    async def keep_as_it_is(connection):
        pass

    async with asyncpg.create_pool(database="postgres", reset=keep_as_it_is) as pool:
        application.state.pool = pool
        yield


application = fastapi.FastAPI(lifespan=lifespan)
connections = queue.SimpleQueue()
for _ in range(4):
    connections.put(psycopg2.connect(dbname="postgres"))


@application.get("/healthy")
def healthy():
    return "ok"


@application.get("/orders/{number}")
async def order(number: int):
    return fastapi.Response("planted" * 3000, 200 if number % 2 else 404)


@application.get("/one")
async def one():
    await application.state.pool.execute("SELECT price FROM items WHERE id = 1")


@application.get("/three")
async def three():
    for _ in range(3):
        await application.state.pool.execute("SELECT id FROM items WHERE price = 2")
        await asyncio.sleep(0.002)


@application.get("/on-loop")
async def on_loop():
    async with application.state.pool.acquire() as connection:
        for item in range(30):
            await connection.execute(f"SELECT pg_sleep(0.001), {item}")  # on-loop


@application.get("/on-thread")
def on_thread():
    connection = connections.get()
    connection.autocommit = True
    for _ in range(30):
        connection.cursor().execute("SELECT pg_sleep(0.001), %s", ["planted"])  # on-thread
    connections.put(connection)


@application.get("/slow")
async def slow():
    await asyncio.sleep(0.3)
