from tests.client.conftest import sdk

__all__ = ["sdk"]
