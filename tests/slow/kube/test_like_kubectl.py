"""A kubeconfig that works for kubectl works for vknode: as the same user, by the same route."""

import random

import pytest

from tests.support.kubeconfigs.comparison import GROUPS, write

pytestmark = pytest.mark.xdist_group("like_kubectl")


def test_generated_combinations_work(draft, compare):
    choose, usable = random.Random(0).choice, 0
    for _ in range(60):
        draft.cluster, draft.env, ca = {}, {}, draft.ca
        usable += compare(write(draft, *(choose(list(group)) for group in GROUPS)))
        draft.ca = ca
    assert usable > 50
