"""Every check of this repository. `nox --list` describes them; docs/contributing.md says what each needs."""

import os
import re
import shutil
import tempfile
import tomllib
from pathlib import Path

import nox

ROOT = Path(__file__).parent
EXTRAS = {
    "postgres": "psycopg",
    "mysql": "pymysql, asyncmy, relayer_sagas.storage.mysql.dialect",
    "sqlmodel": "relayer_sagas.sqlmodel",
    "flask": "relayer_sagas.flask",
    "asyncio": "relayer_sagas.asyncio, aiosqlite, greenlet",
    "rabbitmq": "relayer_sagas.transports.rabbitmq",
    "nats": "relayer_sagas.transports.nats",
    "kafka": "relayer_sagas.transports.kafka",
    "console": "relayer_sagas.console",
    "encryption": "cryptography.fernet",
    "testing": "relayer_sagas.testing, pytest, factory",
}
PARALLEL = ("-n", "4")  # many tests wait on servers and processes, so this suits even two cores
WHOLE = {"RELAYER_TEST_VARIANTS": os.environ.get("RELAYER_TEST_VARIANTS", "all")}
ON_MYSQL = {"RELAYER_TEST_DATABASE": "mysql"}
DATABASE_TESTS = (*PARALLEL, "-m", "database and not campaign")

nox.options.sessions = ["tests", "plain_orm", "sqlalchemy20", "lint", "docs"]
nox.options.error_on_missing_interpreters = True


@nox.session
def tests(session):
    """Run every test in all its variants, and the code in the manual."""
    session.install("-e", ".[dev]")
    session.run("pytest", *PARALLEL, *session.posargs, env=WHOLE)


@nox.session
def sqlalchemy20(session):
    """Run the database tests on SQLAlchemy 2.0."""
    session.install("-e", ".[dev]", "sqlalchemy<2.1")
    session.run("pytest", *DATABASE_TESTS, *session.posargs, env=WHOLE)


@nox.session
def plain_orm(session):
    """Run the saga and batch tests on PostgreSQL with the fast paths off. The differential test does that itself."""
    session.install("-e", ".[dev]")
    chosen = ("-k", "not sqlite and not differential", "tests/sagas", "tests/delivery/test_batches.py")
    session.run("pytest", *DATABASE_TESTS, *chosen, *session.posargs, env=WHOLE | {"RELAYER_FAST_PATHS": "0"})


@nox.session
def lint(session):
    """Check style, types and the direction of imports."""
    session.install("-e", ".[dev,checks]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def docs(session):
    """Build the manual into docs/_build, with warnings as errors."""
    session.install("-e", ".[dev,checks]")
    session.run("sphinx-build", "-q", "-W", "--keep-going", "docs", "docs/_build")


@nox.session
def pgbouncer(session):
    """Run the PostgreSQL tests through PgBouncer in transaction mode."""
    session.install("-e", ".[dev]")
    session.run(
        "pytest", *DATABASE_TESTS, "-k", "not sqlite", *session.posargs, env=WHOLE | {"RELAYER_TEST_PGBOUNCER": "1"}
    )


@nox.session
def released(session):
    """Run the first release's worker, from the git history, beside this one."""
    session.install("-e", ".[dev]")
    session.run("pytest", "tests/compatibility/beside_version_1.py", *session.posargs)


@nox.session
def newest_postgres(session):
    """Run the PostgreSQL tests on the binaries in RELAYER_TEST_POSTGRES_BIN."""
    if "RELAYER_TEST_POSTGRES_BIN" not in os.environ:
        session.error("Set RELAYER_TEST_POSTGRES_BIN to the folder that holds initdb and postgres.")
    session.install("-e", ".[dev]")
    session.run(
        "pytest", *DATABASE_TESTS, "-k", "not sqlite", *session.posargs, env=WHOLE | {"RELAYER_TEST_POSTGRES_URL": None}
    )


def _from_conda_forge(session, name, requirement):
    """Returns the folder of its programs."""
    prefix = Path(session.cache_dir).resolve() / name
    create = ("micromamba", "create", "-q", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge")
    session.run_install(*create, requirement, external=True)
    return str(prefix / "bin")


@nox.session
def mariadb(session):
    """Run every database test on the MariaDB of RELAYER_TEST_MYSQL_URL, or of RELAYER_TEST_MYSQL_BIN."""
    session.install("-e", ".[dev]")
    session.run("pytest", *PARALLEL, *session.posargs, env=WHOLE | ON_MYSQL)


@nox.session
def mysql(session):
    """Run every database test on MySQL 8.4, which micromamba installs from conda-forge."""
    session.install("-e", ".[dev]")
    programs = _from_conda_forge(session, "mysql", "mysql-server=8.4")
    server = {"RELAYER_TEST_MYSQL_URL": None, "RELAYER_TEST_MYSQL_BIN": programs}
    session.run("pytest", *PARALLEL, *session.posargs, env=WHOLE | ON_MYSQL | server)


@nox.session
def rabbitmq4(session):
    """Run the broker tests on RabbitMQ 4, which micromamba installs from conda-forge."""
    session.install("-e", ".[dev]")
    programs = _from_conda_forge(session, "rabbitmq4", "rabbitmq-server=4")
    server = {"RELAYER_TEST_RABBITMQ_URL": None, "RELAYER_TEST_RABBITMQ_BIN": programs}
    chosen = ("-k", "not nats and not kafka", "tests/transports", "tests/delivery/test_telemetry.py")
    session.run("pytest", *chosen, *session.posargs, env=server)


@nox.session(python=os.environ.get("RELAYER_TEST_PYTHON", "3.13"))
def newest_python(session):
    """Run every test on the interpreter in RELAYER_TEST_PYTHON."""
    session.install("-e", ".[dev]")
    session.run("pytest", *PARALLEL, *session.posargs)


@nox.session
def lowest(session):
    """Run every test on the lowest version of each dependency that users install."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    others = [line for name in EXTRAS if name != "sqlmodel" for line in extras[name]]
    # SQLModel needs a later pydantic than the core does, so that extra is left out of the first run.
    tools = [line for line in extras["dev"] if not line.startswith(project["name"])]
    session.install("-e", ".", *tools, *_pinned(project["dependencies"] + others))
    later = ("tests/stacks/test_sqlmodel.py", "docs/sqlmodel.md", "tests/compatibility/test_public_api.py")
    session.run("pytest", *PARALLEL, *(f"--ignore={path}" for path in later), *session.posargs)
    session.install(*_pinned(extras["sqlmodel"]))
    session.run("pytest", *later)


def _pinned(requirements):
    return [re.sub(r">=([\d.]+)(,<[\d.]+)?", r"==\1", line) for line in requirements]


@nox.session
def packaging(session):
    """Install as a user does, outside the checkout: from a wheel, from git, and each extra alone."""
    session.install("build", "uv")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        session.run("python", "-m", "build", "--installer", "uv", "--outdir", folder, silent=True)
        (wheel,) = folder.glob("*.whl")
        saga = _code_of("README.md")
        for requirement in (str(wheel), f"git+{ROOT.as_uri()}"):
            _run_alone(session, folder / "user", requirement, saga)
        for extra, modules in EXTRAS.items():
            program = _code_of(f"docs/{extra}.md") if extra in ("sqlmodel", "flask") else ""
            _run_alone(session, folder / "user", f"{wheel}[{extra}]", f"import relayer_sagas, {modules}\n{program}")


def _code_of(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def _run_alone(session, folder, requirement, program):
    """Run `program` in a new environment that holds only `requirement`."""
    folder.mkdir()
    (folder / "program.py").write_text(program)
    with session.chdir(folder):
        session.run("uv", "venv", "-q", "--python", Path(session.bin) / "python", "env")
        session.run("uv", "pip", "install", "-q", "--python", "env", requirement)
        session.run(folder / "env/bin/python", "program.py", external=True)
        session.run(folder / "env/bin/relayer-sagas", "--help", external=True, silent=True)
    shutil.rmtree(folder)


@nox.session
def campaign(session):
    """Run the fault campaign. `nox -s campaign -- --help` lists its options."""
    session.install("-e", ".[dev]")
    session.run("python", "-m", "tests.campaign", *session.posargs)


@nox.session
def sabotage(session):
    """Run the campaign's flows without each defence in turn, and require that its checker objects."""
    session.install("-e", ".[dev]")
    session.run("pytest", "tests/campaign/sabotaged_flows.py", *session.posargs)


@nox.session
def benchmarks(session):
    """Measure speed against hand-written code."""
    session.install("-e", ".[dev]", "dbos", "pgqueuer", "uvloop")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)
