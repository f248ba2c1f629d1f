"""From a seed to a model and a script of messages."""

from dataclasses import dataclass
from itertools import chain, permutations
from random import Random

from sqlalchemy.sql import ClauseElement

from tests.sagas.ordinary_rows import actions, columns, listeners, mappings  # noqa: F401
from tests.sagas.ordinary_rows.draft import FEATURES, KEYS, Action, Draft, Sql, fresh
from tests.sagas.ordinary_rows.stack import Code, Step

# Seven drivers and five sorts of model, so that 35 consecutive seeds go through every pairing.
DRIVERS = ["psycopg", "asyncpg", "psycopg", "psycopg_async", "pysqlite", "psycopg", "asyncpg"]
# How many features each sort takes from which groups. The first three are the plain classes that shortcuts apply to.
SORTS = [
    {("type",): 3},
    {("type",): 1, ("default",): 2},
    {("type",): 1, ("action",): 2, ("database",): 1},
    {("type",): 1, ("listener",): 2, ("default", "mapping"): 1},
    {("type",): 1, ("default",): 1, ("mapping",): 2, ("listener",): 1, ("action",): 1, ("database", "action"): 1},
]
WAVES = 4


def driver_of(seed):
    driver = DRIVERS[seed % len(DRIVERS)]
    return "aiosqlite" if driver == "pysqlite" and seed % 3 == 0 else driver


def is_postgres(seed):
    return "sqlite" not in driver_of(seed)


def features_of(seed):
    """Each group is dealt like a pack of cards, so that a few dozen seeds use every feature."""
    sort = seed % len(SORTS)
    turn = sum(is_postgres(earlier) == is_postgres(seed) for earlier in range(sort, seed, len(SORTS)))
    chosen = []
    for groups, count in SORTS[sort].items():
        pack = sorted(name for name, each in FEATURES.items() if each.group in groups)
        for position in range(turn * count, (turn + 1) * count):
            deal, index = divmod(position, len(pack))
            chosen.append(Random(f"{sort} {groups} {deal} {is_postgres(seed)}").sample(pack, len(pack))[index])
    return [name for name in dict.fromkeys(chosen) if is_postgres(seed) or not FEATURES[name].needs_postgres]


@dataclass
class Planned:
    step: Step
    arguments: dict  # for the constructor, if this step starts its saga
    actions: list

    def __str__(self):
        new = f"[if new: {self.arguments}] " if self.arguments else ""
        return f"{self.step.number:3}. key {self.step.key}: {new}{'; '.join(each.text for each in self.actions)}"


def seeded_case(seed):
    return Case(seed, driver_of(seed), features_of(seed), _script)


def case_on_mysql(seed):
    features = [name for name in features_of(seed) if not FEATURES[name].needs_postgres]
    return Case(seed, "asyncmy" if seed % 3 == 0 else "pymysql", features, _script)


def case_of_neighbours(seed, driver):
    """Every column type at once. For each column, each two steps write values of two Python types to two states."""
    return Case(seed, driver, [name for name, each in FEATURES.items() if each.group == "type"], _neighbours)


class Case:
    def __init__(self, seed, driver, features, write_script):
        self.driver = driver
        self._title = f"seed {seed}, on {driver}\nfeatures: {', '.join(features)}"
        self.draft = draft = Draft(Random(seed), driver)
        for name in features:
            FEATURES[name].add(draft)
        draft.map()
        self.script = write_script(draft)
        self.steps = [planned.step for planned in self.script]
        self.batch = draft.random.choice([3, 8, 32, 32])
        self.code = Code(draft.State, self._create, self._transition, draft.session_class, draft.session_options)

    def __str__(self):
        return "\n".join([self._title, "script:", *map(str, self.script)])

    def _create(self, step):
        self.draft.journal.begin(step)
        classes = [self.draft.State, *self.draft.subclasses]
        arguments = {name: fresh(value) for name, value in self.script[step.number].arguments.items()}
        return classes[step.key % len(classes)](id=step.key, total=0, **arguments)

    def _transition(self, state, step, ctx):
        journal = self.draft.journal
        if not ctx.is_new:
            journal.begin(step)
        journal.place(step, state)
        for name in () if ctx.is_new else self.draft.shown:
            journal.saw(name, getattr(state, name))
        for action in self.script[step.number].actions:
            journal.saw(action.text, action.run(state, ctx))


def _script(draft):
    """Waves of steps for different keys. Most of a wave set the same columns, so that their writes could be merged."""
    random, script = draft.random, []
    names = random.sample(list(draft.values), len(draft.values))
    for wave in range(WAVES):
        keys = random.sample(KEYS, random.randint(4, len(KEYS)))
        if random.random() < 0.3:
            keys.insert(random.randrange(len(keys)), random.choice(keys))
        given = random.sample(names, random.randint(0, min(1, len(names))))
        assigned = names[wave::WAVES] or random.sample(names, min(1, len(names)))
        for key in keys:
            number = len(script)
            own = assigned if random.random() < 0.9 else random.sample(names, min(1, len(names)))
            todo = [_assign(name, _value(draft, name)) for name in own]
            if random.random() < 0.9:
                todo.append(_add(number + 1))
            for index in range(random.choice([0, 0, 1, 1, 2]) if draft.actions else 0):
                action = random.choice(draft.actions)(key, f"t{number:02}.{index}")
                todo.insert(random.randint(0, len(todo)), action)
            arguments = {name: _value(draft, name) for name in given}
            script.append(Planned(Step(key, number), arguments, todo))
    if random.random() < 0.4:
        random.choice(script[1:-1]).actions.append(Action("raise LookupError", _fail))
    return script


def _neighbours(draft):
    script, draft.shown = [], []
    for name, usual in draft.values.items():
        values = [value for value in [*usual, *draft.doubtful[name]] if not isinstance(value, Sql | None)]
        draft.random.shuffle(values)
        by_type = {(type(value), getattr(value, "tzinfo", None) is None): value for value in values}
        for value in chain.from_iterable(permutations(by_type.values(), 2)):
            script.append(Planned(Step(len(script), len(script)), {}, [_assign(name, value)]))
    draft.rows.append(f"INSERT INTO states (id, total) SELECT generate_series(0, {len(script) - 1}), 0")
    return script


def _value(draft, name):
    doubtful = draft.doubtful.get(name)
    return draft.random.choice(doubtful if doubtful and draft.random.random() < 0.1 else draft.values[name])


def _assign(name, value):
    return Action(f"{name} = {value!r}", lambda state, ctx: setattr(state, name, fresh(value)))


def _add(amount):
    def run(state, ctx):
        if not isinstance(state.total, ClauseElement):
            state.total += amount

    return Action(f"total += {amount}", run)


def _fail(state, ctx):
    raise LookupError
