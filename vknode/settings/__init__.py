"""The agent's configuration: what can be set, and where it is read from.

Start with `model`, which lists every setting. `types` converts and checks their values, `sources`
finds them in the environment and in the `--config` file, and `files` reads such a file and words
what is wrong with it. Flags are made from the model by `cli/flags.py`.
"""
