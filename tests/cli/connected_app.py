"""An application that connects as it is imported, and tells the server which process opened each connection."""

import os

from sqlalchemy import create_engine, event, text

from relayer_sagas import Relayer
from tests.cli.worker_app import Job

engine = create_engine(os.environ["URL"], connect_args={"prepare_threshold": None})


@event.listens_for(engine, "do_connect")
def sign(dialect, record, arguments, parameters):
    parameters["application_name"] = str(os.getpid())


def report(job: Job, ctx):
    opener = ctx.session.scalar(text("SHOW application_name"))
    print(f"Process {os.getpid()} used a connection of process {opener}.")


app = Relayer(engine)
app.consumer("jobs").handler(report).build()
engine.connect().close()  # it stays open in the pool
