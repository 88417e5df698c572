import pytest

from tests.plugins.berthop.tiny_models import save_tiny_bert


@pytest.fixture(scope="session")
def bert_path(tmp_path_factory):
    """The directory of a tiny BERT checkpoint, as a string."""
    return save_tiny_bert(tmp_path_factory.mktemp("bert"))
