"""A Flask site whose SQLAlchemy pool is too small."""

import flask
import sqlalchemy

application = flask.Flask(__name__)
engine = sqlalchemy.create_engine("postgresql+psycopg:///postgres", pool_size=1, max_overflow=0)


@application.get("/healthy")
def healthy():
    return {}


@application.get("/pool")
def monthly_report():
    with engine.connect() as connection:  # sqlalchemy-pool
        connection.execute(sqlalchemy.text("SELECT pg_sleep(0.1)"))
    return {}
