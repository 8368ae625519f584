from tests.cli.conftest import BUILD, ROOT, cache, lanecheck

__all__ = ["BUILD", "ROOT", "cache", "lanecheck"]
