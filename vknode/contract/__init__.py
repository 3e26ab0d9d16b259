"""What a provider's author reads: the classes to subclass, and the records that they exchange.

Start at `provider.py`, or at `runtime.py` for a back end that runs single containers. A provider is
given a `Context` (`context.py`), is asked to start a `Pod` (`pod.py`) as a `Run` (`run.py`), and
answers with a state (`state.py`). Names with a leading underscore are for vknode's own providers.
"""
