"""A workload as an application of this library declares it, through the public API alone."""

from sqlalchemy.orm import Session

from relayer_sagas import AsyncSaga, Saga, SagaState, TenantSagaState, message


class Application:
    def __init__(self, workload):
        Order = workload.map_order(TenantSagaState if workload.TENANT else SagaState)

        @message("step", key="order_id")
        class Step(workload.Step):
            pass

        def take_step(order, step, ctx):
            if workload.take_step(order, step, lambda: ctx.session):
                ctx.send(step)
            else:
                ctx.complete()

        class Steps(Saga[Order, Step]):
            def create(self, step, ctx):
                return Order(**workload.new_order_fields(step))

            def transition(self, order, step, ctx):
                take_step(order, step, ctx)

        class AsyncSteps(AsyncSaga[Order, Step]):
            async def create(self, step, ctx):
                return Order(**workload.new_order_fields(step))

            async def transition(self, order, step, ctx):
                take_step(order, step, ctx)

        self.workload, self.Step, self.Steps, self.AsyncSteps = workload, Step, Steps, AsyncSteps

    def consumer(self, app, saga):
        builder = app.consumer("steps").saga(saga())
        return builder.hook(self.workload.hook) if self.workload.hook else builder

    def send(self, app, session, n):
        app.send(session, self.Step(**self.workload.first_fields(n)), tenant=self.workload.TENANT)

    def start(self, app, numbers):
        for first in range(0, len(numbers), 1000):
            with Session(app.engine) as session, session.begin():
                for n in numbers[first : first + 1000]:
                    self.send(app, session, n)
