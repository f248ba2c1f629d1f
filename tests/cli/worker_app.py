"""An application for worker processes. Files in the current folder steer it and record what it did."""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path

from relayer_sagas import AsyncRelayer, Relayer, message


@message("job")
@dataclass
class Job:
    name: str


def run(job: Job, ctx):
    Path(f"{job.name}.started").touch()
    while Path(f"{job.name}.hold").exists():
        time.sleep(0.02)


async def run_async(job: Job, ctx):
    Path(f"{job.name}.started").touch()
    while Path(f"{job.name}.hold").exists():
        await asyncio.sleep(0.02)


def make(url, is_async=False):
    app = (AsyncRelayer if is_async else Relayer)(url)
    app.consumer("jobs").handler(run_async if is_async else run).build()
    return app


def app():
    try:
        Path("hang").rename(f"hung.{os.getpid()}")
    except FileNotFoundError:
        return make(os.environ["URL"], os.environ.get("KIND") == "async")
    time.sleep(600)
