"""What a model's path says about it."""


def get_model_name_from_path(model_path: str) -> str:
    """The last part of a path or hub name; `run/checkpoint-500` gives `run_checkpoint-500`."""
    parts = str(model_path).strip("/").split("/")
    if parts[-1].startswith("checkpoint-") and len(parts) > 1:
        return f"{parts[-2]}_{parts[-1]}"
    return parts[-1]
