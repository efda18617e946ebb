import pytest

import octavo


@pytest.fixture(autouse=True)
def _empty_table():
    octavo.clear_tuning()
    yield
    octavo.clear_tuning()
