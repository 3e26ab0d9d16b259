"""The login helper: the agent's hands on the login node. Start reading in `main.py`.

It keeps nothing that matters in memory, so the agent may end it and start another at any time.
It uses threads and blocking calls.
"""
