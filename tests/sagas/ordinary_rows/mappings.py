"""Features of the mapping and of the database: relationships, inheritance, derived columns, triggers and rules."""

from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy.orm import column_property, composite, mapped_column, relationship

from relayer_sagas import XminSagaState
from tests.sagas.ordinary_rows.draft import Action, feature

LOADERS = ["select", "selectin", "joined"]


@dataclass
class Point:
    x: int | None
    y: int | None


@feature("mapping")
def children(draft):
    class Line(draft.Base):
        __tablename__ = "lines"
        id = mapped_column(sa.String, primary_key=True)
        state_id = mapped_column(sa.ForeignKey("states.id"))
        quantity = mapped_column(sa.Integer, default=1)

    cascade = draft.random.choice(["all, delete-orphan", "save-update"])
    backref = draft.random.choice(["state", None])
    lazy = draft.random.choice(LOADERS)
    draft.body["lines"] = relationship(Line, lazy=lazy, cascade=cascade, backref=backref, order_by=Line.id)

    def remove(state, ctx):
        return state.lines.pop(0) if state.lines else None

    def double(state, ctx):
        for line in state.lines:
            line.quantity *= 2
        return [(line.id, line.quantity) for line in state.lines]

    @draft.action
    def append(key, tag):
        return Action(f"lines.append({tag}), {lazy}", lambda state, ctx: state.lines.append(Line(id=tag, quantity=1)))

    draft.action(append)
    draft.action(lambda key, tag: Action(f"lines.pop(0), {cascade}", remove))
    draft.action(lambda key, tag: Action("double each line", double))


@feature("mapping")
def shared_parent(draft):
    class Customer(draft.Base):
        __tablename__ = "customers"
        id = mapped_column(sa.Integer, primary_key=True, autoincrement=False)
        spent = mapped_column(sa.Integer)

    lazy = draft.random.choice(LOADERS)
    draft.column("customer_id", sa.Integer, [1, 1, 2], sa.ForeignKey("customers.id"), doubtful=[99])
    draft.body["customer"] = relationship(Customer, lazy=lazy)
    draft.rows.append("INSERT INTO customers (id, spent) VALUES (1, 0), (2, 0)")

    def spend(state, ctx):
        if customer := state.customer:
            customer.spent += 1
            return customer.spent

    draft.action(lambda key, tag: Action(f"customer.spent += 1, {lazy}", spend))


@feature("mapping")
def inheritance(draft):
    is_joined = draft.random.random() < 0.5
    draft.body["kind"] = mapped_column(sa.String)
    draft.body["__mapper_args__"] |= {"polymorphic_on": "kind", "polymorphic_identity": "usual"}
    if draft.random.random() < 0.3:
        draft.body["__mapper_args__"]["with_polymorphic"] = "*"

    @draft.once_mapped
    def derive(state):
        body = {"__mapper_args__": {"polymorphic_identity": "special"}, "perk": mapped_column(sa.String, default="no")}
        if is_joined:
            body |= {"__tablename__": "specials", "id": mapped_column(sa.ForeignKey("states.id"), primary_key=True)}
        draft.subclasses.append(type("Special", (state,), body))

    @draft.action
    def change_perk(key, tag):
        def run(state, ctx):
            if type(state) is not draft.State:
                before, state.perk = None if ctx.is_new else state.perk, tag
                return before

        return Action(f"perk = {tag!r}, {'joined' if is_joined else 'single'} inheritance", run)


@feature("mapping")
def composite_column(draft):
    draft.column("x", sa.Integer, [])
    draft.column("y", sa.Integer, [])
    draft.body["point"] = composite(Point, "x", "y")
    draft.values["point"] = [Point(1, 2), Point(1, 3), Point(None, 4)]
    draft.shown.append("point")


@feature("mapping")
def deferred_column(draft):
    document = '{"b":  0.12345678901234567890123}'
    default = sa.func.concat(document) if draft.is_mysql else document  # there it must be an expression
    draft.body["archive"] = mapped_column(sa.JSON, deferred=True, server_default=default)
    draft.values["archive"] = [{"b": 1}]
    draft.action(lambda key, tag: Action("read archive", lambda state, ctx: state.archive))


@feature("mapping")
def subquery_property(draft):
    is_deferred = draft.random.random() < 0.5

    @draft.once_mapped
    def add(state):
        everyone = state.__table__.alias()
        total = sa.select(sa.func.sum(everyone.c.total)).scalar_subquery()
        state.grand_total = column_property(total, deferred=is_deferred)

    draft.shown.append("grand_total")
    draft.action(lambda key, tag: Action("read grand_total", lambda state, ctx: state.grand_total))


@feature("mapping")
def computed_column(draft):
    draft.column("doubled", sa.Integer, [], sa.Computed("total * 2", persisted=True))
    draft.action(lambda key, tag: Action("read doubled", lambda state, ctx: state.doubled))


@feature("mapping")
def renamed_column(draft):
    draft.body["alias"] = mapped_column("an odd name", sa.String)
    draft.values["alias"] = ["a", "b", None]
    draft.shown.append("alias")


@feature("mapping", needs_postgres=True)
def xmin_version(draft):
    draft.mixin = XminSagaState


def add_trigger(draft, name, when, body):
    if draft.is_postgres:
        draft.ddl += [
            f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NEW; END $$",
            f"CREATE TRIGGER {name} {when} ON states FOR EACH ROW EXECUTE FUNCTION {name}()",
        ]
    else:
        draft.ddl.append(f"CREATE TRIGGER {name} {when} ON states FOR EACH ROW BEGIN {body}; END")


@feature("database")
def auditing_triggers(draft):
    audit = "INSERT INTO audit (state_id, what) VALUES (NEW.id, {})".format
    if draft.is_mysql:
        add_trigger(draft, "inserted", "AFTER INSERT", audit("concat('inserted ', NEW.total)"))
        add_trigger(draft, "updated", "AFTER UPDATE", audit("concat('updated ', OLD.total, ' to ', NEW.total)"))
        return
    add_trigger(draft, "inserted", "AFTER INSERT", audit("'inserted ' || NEW.total"))
    add_trigger(draft, "updated", "AFTER UPDATE", audit("'updated ' || OLD.total || ' to ' || NEW.total"))
    add_trigger(draft, "named", "AFTER UPDATE OF total", audit("'total was in the SET list'"))


@feature("database", needs_postgres=True)
def rewriting_trigger(draft):
    """The mapping may know of it, through `server_onupdate`, or not."""
    known = {"server_default": sa.FetchedValue(), "server_onupdate": sa.FetchedValue()}
    draft.column("stamp", sa.Integer, [], **draft.random.choice([known, {}]))
    add_trigger(draft, "stamp", "BEFORE INSERT OR UPDATE", "NEW.stamp = coalesce(NEW.stamp, 0) + NEW.total + 1")


@feature("database", needs_postgres=True)
def refusing_trigger(draft):
    add_trigger(draft, "refuse", "BEFORE UPDATE", "IF mod(NEW.total, 7) = 6 THEN RAISE 'refused'; END IF")


@feature("database", needs_postgres=True)
def auditing_rule(draft):
    on = draft.random.choice(["INSERT", "UPDATE"])
    audit = "INSERT INTO audit (state_id, what) VALUES (NEW.id, 'rule ' || NEW.total)"
    draft.ddl.append(f"CREATE RULE audited AS ON {on} TO states DO ALSO {audit}")
