"""These are the bodies of tests that more than one tier runs. pytest does not collect this folder.

Most take the fixture `host`, which is the `process` provider in tests/quick and tests/slow, and the
`docker` provider on each engine in tests/containers. A tier's file runs them with
`from tests.shared.NAME import *`. A body whose name does not begin with `test_` is called by a test
in each tier, which gives it that tier's parameters.
"""
