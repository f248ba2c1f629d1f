"""An ordered consumer that records, in the database, the order in which its messages committed."""

from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import message


class Base(DeclarativeBase):
    pass


class Posting(Base):
    __tablename__ = "postings"
    id: Mapped[int] = mapped_column(primary_key=True)
    account: Mapped[str]
    number: Mapped[int]


@message("ledger.post", key="account")
class Post(BaseModel):
    account: str
    number: int


def posts(account, *numbers):
    return [Post(account=account, number=number) for number in numbers]


def serve(app, before=lambda post, ctx: None, configure=lambda consumer: consumer):
    def record(post: Post, ctx):
        before(post, ctx)
        ctx.session.add(Posting(account=post.account, number=post.number))

    pipeline = configure(app.consumer("ledger").handler(record).ordered()).build()
    app.create(Base.metadata)
    return pipeline


def posted(app):
    accounts = {}
    for posting in app.scalars(select(Posting).order_by(Posting.id)):
        accounts.setdefault(posting.account, []).append(posting.number)
    return accounts


def failing_on(broken):
    """Fails while `(account, number)` is in the set."""

    def before(post, ctx):
        if (post.account, post.number) in broken:
            raise ConnectionError("the bank is closed")

    return before
