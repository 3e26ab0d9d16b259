"""This package turns a pod's manifest, and the objects that it names, into a `Pod`.

Start with `resolver.py`. It gathers what the pod needs from the API server: ConfigMaps and Secrets
(`sources.py`), tokens (`tokens.py`), claims (`claims.py`) and Services (`services.py`). `inputs.py`
then builds the `Pod` with no further I/O, with the help of `env.py`, `volumes.py`, `downward.py`
and `pull.py`.
"""
