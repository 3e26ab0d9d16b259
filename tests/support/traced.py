"""A provider with a span and a log line of its own."""

from opentelemetry import trace

from vknode import MockProvider, RetryLater


class Traced(MockProvider):
    refused = False

    async def start(self, run, pod):
        if not self.refused:
            self.refused = True
            raise RetryLater(f"cannot use {pod.containers[0].env}", after=0.1)
        with trace.get_tracer("cloud").start_as_current_span("create instance"):
            self.context.log.info("instance.created")
        return await super().start(run, pod)
