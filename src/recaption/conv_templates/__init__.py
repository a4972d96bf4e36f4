"""Chat templates, with QServe's API."""

from recaption.conv_templates.names import get_model_name_from_path

__all__ = ["get_model_name_from_path"]
