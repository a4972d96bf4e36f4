"""The family that a config names."""

from recaption.models.vision.llava import Llava, LlavaNext, LlavaNextVideo
from recaption.models.vision.sight import Sight, VisionSource
from recaption.models.vision.smolvlm import SmolVlm


def load_sight(source: VisionSource) -> Sight:
    llavas = {"llava": Llava, "llava_next": LlavaNext, "llava_next_video": LlavaNextVideo}
    return llavas.get(source.config.model_type, SmolVlm)(source)
