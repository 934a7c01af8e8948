import pytest


def pytest_itemcollected(item):
    """Most tests here have a text that is too long. Those about the warning ask for it."""
    item.add_marker(pytest.mark.filterwarnings("ignore:.* cut to max_length"), append=False)
