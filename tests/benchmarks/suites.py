"""What each suite runs. A contender is `[VARIABLE=value] [OTHER] module options`; a column's first is its base."""

from dataclasses import dataclass

from tests.benchmarks.declarations import DECLARATIONS

OTHER = "OTHER"  # marks a contender that imports the library from the checkout given with --against
WORKLOADS = ("integers", "shop")
DEFAULT, BATCHED, DBOS_STEP = "relayer_sagas", "relayer_sagas, .batch(128)", "DBOS, step"
CONTENDERS = {
    "hand-written": "handwritten --sagas 500",
    "DBOS, transaction": "peer_dbos --mode transaction --sagas 250",
    DBOS_STEP: "peer_dbos --mode step --sagas 500",
    "pgqueuer": "peer_pgqueuer --sagas 1000",
    DEFAULT: "product --sagas 1000",
    BATCHED: "product --batch 128 --sagas 4000",
    "relayer_sagas, async psycopg": "product --mode psycopg --sagas 1000",
    "relayer_sagas, async asyncpg": "product --mode asyncpg --sagas 1000",
}
GROWING = ("held", "timeouts", "failing")
MODES = {"default": CONTENDERS[DEFAULT], "batched": CONTENDERS[BATCHED]}


@dataclass
class Suite:
    """With `figures`, a cell shows the first of them that its contender reports. Without, one column shows all."""

    columns: dict[str, dict[str, str]]
    figures: tuple[str, ...] = ()
    size: float = 1


def listing(contenders, size=1):
    return Suite({"": contenders}, size=size)


def adding(options, contenders):
    return {label: f"{command} {options}" for label, command in contenders.items()}


def declared(command):
    rows = {name: f"{command} --workload {name}" for name in DECLARATIONS}
    return {"bare": command, "no fast paths": f"RELAYER_FAST_PATHS=0 {command}", **rows}


def compared(command):
    return {"other": f"{OTHER} {command}", "this": command}


SUITES = {
    "rates": listing({**CONTENDERS, "bare driver": "floor --sagas 1000"}),
    "shop": listing(adding("--workload shop", CONTENDERS)),
    # With no delay, the server may answer the start of a pipeline before its end is sent, which counts as several.
    "round-trips": Suite(
        {workload: adding(f"--workload {workload} --delay 1", CONTENDERS) for workload in WORKLOADS},
        ("round_trips",),
        size=0.5,
    ),
    "network": listing(adding("--delay 1", CONTENDERS), size=0.5),
    "equal-concurrency": Suite(
        {
            f"{workload}, {count} at once": adding(
                f"--workload {workload} --delay 1 --concurrency {count}",
                {DBOS_STEP: CONTENDERS[DBOS_STEP], DEFAULT: "product --sagas 500"},
            )
            for workload in WORKLOADS
            for count in (4, 8, 16)
        },
        ("steps_per_second",),
    ),
    "declarations": Suite({mode: declared(command) for mode, command in MODES.items()}, ("steps_per_second",), 0.4),
    "against": Suite(
        {
            f"{workload}, {mode}": compared(f"{command} --workload {workload}")
            for workload in WORKLOADS
            for mode, command in MODES.items()
        }
        | {"import": compared("scenarios imports")},
        ("steps_per_second", "import_ms"),
    ),
    "flows": Suite(
        {
            workload: adding(
                f"--workload {workload}",
                {"saga": CONTENDERS[DEFAULT], "flow": "flows --sagas 1000", "DBOS": CONTENDERS["DBOS, transaction"]},
            )
            for workload in WORKLOADS
        },
        ("steps_per_second",),
    ),
    "encryption": Suite(
        {
            mode: adding("--workload shop", {"in clear": command, "encrypted": f"{command} --encrypted"})
            for mode, command in MODES.items()
        },
        ("steps_per_second",),
    ),
    # With --url mysql://...
    "mysql": listing(
        adding("--workload shop", {name: CONTENDERS[name] for name in ("hand-written", DEFAULT, BATCHED)})
    ),
    "mysql-scale": listing({"empty": CONTENDERS[DEFAULT], "full tables": f"{CONTENDERS[DEFAULT]} --ballast 1000000"}),
    "children": listing(
        {
            f"{count:,} {end}": f"flows --mode {end} --sagas {count}"
            for end in ("completed", "rejected")
            for count in (1000, 10_000)
        }
    ),
    "waking": listing({"in another process": "flows --mode waking --sagas 320"}),
    "limits": listing({kind: f"limits fleet {kind}" for kind in ("free", "concurrency", "rate")}),
    "beside": listing({kind: f"limits beside {kind}" for kind in ("free", "paused", "limited", "tenants")}),
    "overtaking": listing({kind: f"limits overtaking {kind}" for kind in ("priority", "fair")}),
    "idle-limited": listing({kind: f"limits idle {kind}" for kind in ("free", "limited")}),
    "latency": listing(
        {
            DEFAULT: "product --latency --sagas 220",
            "pgqueuer": "peer_pgqueuer --latency --sagas 220",
            "DBOS, transaction": "peer_dbos --latency --sagas 220 --mode transaction",
            DBOS_STEP: "peer_dbos --latency --sagas 220 --mode step",
        }
    ),
    "scale": listing(
        {
            "1,000 sagas": "product --sagas 1000",
            "10,000 sagas": "product --sagas 10000",
            "1,000 sagas, full tables": "product --sagas 1000 --ballast 1000000",
        }
    ),
    "hot": listing(
        {"1 thread": "scenarios hot", "2 processes of 8 threads": "scenarios hot --processes 2 --threads 8"}
    ),
    "idle": listing({"1 consumer": "scenarios idle", "50 consumers": "scenarios idle --consumers 50"}),
    "imports": listing({"import": "scenarios imports"}),
    "concurrency": listing(
        {f"{count} at once": f"product --sagas 500 --delay 1 --concurrency {count}" for count in (4, 1, 8, 16)}
    ),
    "growth": listing(
        {f"{name}, {count:,}": f"growth {name} --count {count}" for name in GROWING for count in (500, 5000)}
    ),
    "memory": listing({f"batches of {size}": f"growth memory --count 200 --batch {size}" for size in (1, 128)}),
    "soak": listing({"ten minutes": "scenarios soak --seconds 600"}),
    "vacuum": listing({"a long transaction": "scenarios soak --seconds 300 --hold 3"}),
}
