"""A FastAPI service on asyncpg, behind a middleware that runs each handler in a task of its own."""

import contextlib
import os

import asyncpg
import fastapi
import faults
import requests


@contextlib.asynccontextmanager
async def lifespan(application):
    async with asyncpg.create_pool(database="postgres", min_size=2, max_size=2) as pool:
        application.state.pool = pool
        yield


application = fastapi.FastAPI(lifespan=lifespan)


@application.middleware("http")
async def add_header(request, call_next):
    response = await call_next(request)
    response.headers["Server"] = "shop"
    return response


@application.get("/healthy")
async def healthy():
    price = await application.state.pool.fetchval("SELECT price FROM items WHERE id = 2")
    return price + faults.price_basket()


@application.get("/pool")
async def monthly_report():
    async with application.state.pool.acquire() as connection:  # asyncpg-pool
        await connection.execute("SELECT pg_sleep(0.1)")


@application.get("/blocking")
async def exchange_rate():
    return requests.get(os.environ["UPSTREAM"] + "/shipping").status_code  # blocking


@application.get("/{name}")
def fault(name):
    return faults.ROUTES[name]()
