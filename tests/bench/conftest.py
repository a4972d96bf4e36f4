from tests.fake_server import serve

__all__ = ["serve"]
