from tests.support.kubeconfigs.comparison import compare, draft, material  # noqa: F401
