"""Pictures and videos, decoded as a model should see them. Knows no model, and imports no torch."""

from recaption.media.kinds import Video

__all__ = ["Video"]
