"""Chat templates, with QServe's API."""

from recaption.conv_templates.conversation import Conversation
from recaption.conv_templates.lookup import get_conv_template, get_conv_template_name
from recaption.conv_templates.names import get_model_name_from_path

__all__ = ["Conversation", "get_conv_template", "get_conv_template_name", "get_model_name_from_path"]
